// Runs model.wasm, in a browser or in Node. It is the same for every model.

/** `source` is the URL or the bytes of model.wasm. */
export async function load(source = new URL("model.wasm", import.meta.url)) {
  const module = await WebAssembly.compile(await read(source));
  const section = (name) => new Response(WebAssembly.Module.customSections(module, name)[0]);
  const facts = await section("facts").json();
  const inflated = section("tables").body.pipeThrough(new DecompressionStream("deflate"));
  const { exports: wasm } = await WebAssembly.instantiate(module);
  const { buffer } = wasm.memory;
  new Uint8Array(buffer).set(new Uint8Array(await new Response(inflated).arrayBuffer()), wasm.stored());
  wasm.start();
  const floats = (at, shape) => new Float32Array(buffer, at, shape[0] * shape[1] * shape[2]);
  const input = floats(wasm.input(), facts.inputShape);
  const output = floats(wasm.output(), facts.outputShape);

  /** From one normalised image, CHW, to the model's outputs. */
  function run(normalisedChw) {
    // Bytes are pixels that nobody has normalised.
    if (normalisedChw?.length !== input.length || normalisedChw.BYTES_PER_ELEMENT === 1)
      throw new TypeError(`run takes ${facts.inputShape.join(" x ")} floats. For pictures, use predict.`);
    input.set(normalisedChw);
    wasm.run();
    return output.slice();
  }

  /** From a picture to what `run` takes, by the route that training took. */
  function prepare(picture) {
    const [channels, height, width] = facts.inputShape;
    if (!facts.preprocess) throw new Error("This model records no normalisation, so it cannot take pictures.");
    if (channels !== 1 && channels !== 3)
      throw new Error(`Pictures have 1 or 3 channels, and the model takes ${channels}.`);
    const { mean, std } = facts.preprocess, { fround } = Math;
    const rgb = fitted(rowsOf(picture), width, height, facts.preprocess);
    const grey = (at) => (19595 * rgb[at] + 38470 * rgb[at + 1] + 7471 * rgb[at + 2] + 32768) >> 16;
    const chw = new Float32Array(input.length), pixels = height * width;
    for (let c = 0; c < channels; c++) {
      const centre = fround(mean[c % mean.length]), spread = fround(std[c % std.length]);
      for (let p = 0; p < pixels; p++)
        chw[c * pixels + p] = fround(fround((channels === 1 ? grey(3 * p) : rgb[3 * p + c]) / 255) - centre) / spread;
    }
    return chw;
  }

  /** From what `run` gives to every class, the likeliest first. */
  function rank(outputs) {
    if (output.length > facts.outputShape[0]) throw new Error("The model gives maps, not class scores.");
    const scores = Array.from(outputs), areLogits = facts.ending === "logits";
    if (!scores.every(Number.isFinite)) throw new Error("The model's outputs are NaN or infinite.");
    // A single output speaks for the second of two classes.
    if (scores.length === 1) scores.unshift(areLogits ? 0 : 1 - scores[0]);
    const order = [...scores.keys()].sort((a, b) => scores[b] - scores[a]);
    const { temperature } = facts.confidence, needsSoftmax = areLogits || temperature !== 1;
    const logits = areLogits ? scores : scores.map((each) => Math.log(Math.max(each, 2 ** -1022)));
    const chances = needsSoftmax ? logits.map((each) => Math.exp((each - logits[order[0]]) / temperature)) : scores;
    const total = needsSoftmax ? sum(chances) : 1;
    return order.map((index) => ({ label: facts.classes[index], probability: chances[index] / total, index }));
  }

  /** Whether to trust the first of what `rank` gave, for the picture as `prepare` gave it. */
  function isSure({ probability }, normalisedChw) {
    const { threshold, least_spread } = facts.confidence;
    return probability >= threshold && spreadOf(normalisedChw, facts.inputShape[0], facts.preprocess) >= least_spread;
  }

  /** `picture` is an image, a canvas, a video, an ImageBitmap, or `{ data, width, height }`. */
  function predict(picture) {
    const prepared = prepare(picture), [best] = rank(run(prepared));
    return { ...best, sure: isSure(best, prepared) };
  }

  const { classes, inputShape, confidence } = facts;
  return { run, prepare, rank, isSure, predict, classes, inputShape, confidence };
}

/** The largest standard deviation in a channel. Back in whole pixels, it has the same bits as in Python. */
function spreadOf(normalisedChw, channels, { mean, std }) {
  const count = normalisedChw.length / channels;
  let largest = 0;
  for (let c = 0; c < channels; c++) {
    const centre = mean[c % mean.length], scale = std[c % std.length];
    let total = 0, squares = 0;
    for (let at = c * count; at < (c + 1) * count; at++) {
      const pixel = Math.round((normalisedChw[at] * scale + centre) * 255);
      (total += pixel), (squares += pixel * pixel);
    }
    largest = Math.max(largest, count * squares - total * total);
  }
  return Math.sqrt(largest) / count;
}

/** In a browser, a File or Blob as a picture: upright, and like Pillow with no colour profile. */
export async function decode(file) {
  // Browsers agree on a JPEG's EXIF. A WebP's or a PNG's is kept from them, and followed here.
  const { rest = file, exif } = splitExif(new Uint8Array(await file.arrayBuffer()));
  const picture = await createImageBitmap(rest, { colorSpaceConversion: "none" });
  const turn = exif && TO_UPRIGHT[orientation(exif)];
  if (!turn) return picture;
  const [a, b, c, d] = turn, { width, height } = picture;
  const canvas = a ? new OffscreenCanvas(width, height) : new OffscreenCanvas(height, width);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.setTransform(a, b, c, d, a + c < 0 ? canvas.width : 0, b + d < 0 ? canvas.height : 0);
  context.drawImage(picture, 0, 0);
  picture.close();
  return canvas.transferToImageBitmap();
}

// For each EXIF orientation, a canvas's matrix.
const TO_UPRIGHT = {
  2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
};
const fourLetters = (bytes, at) => String.fromCharCode(...bytes.subarray(at, at + 4));

/** The EXIF chunk of a WebP or a PNG, if it has one, and the file without it. */
function splitExif(bytes) {
  const view = new DataView(bytes.buffer), isWebp = fourLetters(bytes, 8) === "WEBP";
  if (!isWebp && fourLetters(bytes, 0) !== "\x89PNG") return {};
  for (let at = isWebp ? 12 : 8, end; at + 8 <= bytes.length; at = end) {
    const size = isWebp ? view.getUint32(at + 4, true) : view.getUint32(at);
    end = at + 8 + size + (isWebp ? size % 2 : 4);
    if (isWebp ? fourLetters(bytes, at) !== "EXIF" : fourLetters(bytes, at + 4) !== "eXIf") continue;
    if (isWebp) view.setUint32(4, view.getUint32(4, true) - (end - at), true);
    return { exif: bytes.subarray(at + 8, at + 8 + size), rest: new Blob([bytes.subarray(0, at), bytes.subarray(end)]) };
  }
  return {};
}

/** Damaged tags leave a picture as it is, as they do in Python. */
function orientation(exif) {
  const tiff = exif.slice(fourLetters(exif, 0) === "Exif" ? 6 : 0), view = new DataView(tiff.buffer);
  const little = fourLetters(tiff, 0).startsWith("II"), TAG = 0x112, LONG = 4;
  const short = (at) => view.getUint16(at, little), long = (at) => view.getUint32(at, little);
  if (tiff.length < 8) return 1;
  for (let n = 0, at = long(4) + 2; at + 12 <= tiff.length && n < short(long(4)); n++, at += 12)
    if (short(at) === TAG) return short(at + 2) === LONG ? long(at + 8) : short(at + 8);
  return 1;
}

async function read(source) {
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return source;
  if (globalThis.process?.versions?.node && !/^https?:/.test(source)) {
    const builtIn = "node:fs/promises", path = /^file:/.test(source) ? new URL(source) : source;
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ builtIn)).readFile(path);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`${source} could not be fetched: status ${response.status}.`);
  return response.arrayBuffer();
}

/** A picture's size, and `row(y)`: RGB on white, every `depth` bytes, asked for from the top down. */
function rowsOf(picture) {
  const width = picture?.naturalWidth ?? picture?.videoWidth ?? picture?.width;
  const height = picture?.naturalHeight ?? picture?.videoHeight ?? picture?.height;
  if (!(width > 0 && height > 0))
    throw new TypeError("That is no picture, or it has not loaded yet. For a file, use `await decode(file)`.");
  if (picture.data) {
    const { data } = picture, depth = data.length / width / height;
    if (data.BYTES_PER_ELEMENT !== 1 || ![1, 3, 4].includes(depth))
      throw new TypeError("A picture's `data` is a typed array of 1, 3 or 4 bytes for each pixel.");
    if (depth === 3) return { width, height, depth, row: (y) => data.subarray(3 * width * y) };
    const line = new Uint8Array(3 * width);
    function row(y) {
      for (let x = 0, at = y * width * depth; x < width; x++, at += depth) {
        const alpha = depth === 4 ? data[at + 3] : 255;
        for (let c = 0; c < 3; c++) {
          const value = data[depth === 4 ? at + c : at];
          line[3 * x + c] = alpha === 255 ? value : 255.5 - ((255 - value) * alpha) / 255;
        }
      }
      return line;
    }
    return { width, height, depth: 3, row };
  }
  // In bands, since phones allow no canvas as large as their own photos.
  const rows = Math.min(height, Math.ceil(4e6 / width));
  const context = new OffscreenCanvas(width, rows).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  let band, top = -rows;
  function row(y) {
    if (y >= top + rows) {
      top = y;
      context.fillRect(0, 0, width, rows);
      context.drawImage(picture, 0, -top, width, height);
      band = context.getImageData(0, 0, width, rows).data;
    }
    return band.subarray(4 * width * (y - top));
  }
  return { width, height, depth: 4, row };
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
const spline = (x) => (x < 0.5 ? 0.75 - x * x : x < 1.5 ? (x - 1.5) ** 2 / 2 : 0);
const sharpened = (taps) => (x) => sum(taps.map((tap, n) => tap * spline(Math.abs(x + n - (taps.length >> 1)))));
const cubic = (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4));
// Pillow's filters, each with its reach. A canvas scales differently in every browser.
const FILTERS = {
  box: [0.5, () => 1],
  bilinear: [1, (x) => 1 - x],
  hamming: [1, (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x))],
  bicubic: [2, cubic],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
  mks2013: [2.5, sharpened([-1, 6, -1])],
  mks2021: [4.5, sharpened([-1, 6, -35, 204, -35, 6, -1])],
};
const ONE = 1 << 22;

/** Along one axis of `size` pixels, `from` to `to` become `resized` pixels, of which the middle
 * `kept` stay. For each of those: the first pixel that it reads, and the weights in fixed point. */
function windows(size, from, to, resized, kept, resample) {
  const start = Math.fround(from), scale = Math.fround(Math.fround(to) - start) / resized;
  const half = (resized - kept) / 2, skipped = half % 1 ? 2 * Math.round(half / 2) : half;
  // Pillow does not filter an axis that it only crops, which shows with the filters that sharpen.
  if (scale === 1 && Number.isInteger(start)) resample = "nearest";
  // Pillow finds the nearest pixel by adding up steps, which decides the ties.
  let nearest = start + scale / 2;
  for (let n = 0; n < skipped; n++) nearest += scale;
  return Array.from({ length: kept }, (_, n) => {
    const at = skipped + n, centre = start + (at + 0.5) * scale, widening = Math.max(scale, 1);
    if (at < 0 || at >= resized) return { first: 0, weights: Int32Array.of() };
    if (resample === "nearest") {
      const first = Math.floor(nearest);
      nearest += scale;
      return { first, weights: Int32Array.of(ONE) };
    }
    const [reach, filter] = FILTERS[resample];
    const first = Math.max(Math.floor(centre - reach * widening + 0.5), 0);
    const length = Math.min(Math.floor(centre + reach * widening + 0.5), size) - first;
    const raw = Array.from({ length }, (_, k) => {
      const x = (first + k - centre + 0.5) * (1 / widening);
      return x > -reach && x <= reach ? filter(Math.abs(x)) : 0;
    });
    const total = sum(raw);
    return { first, weights: Int32Array.from(raw, (each) => Math.round((each / total) * ONE)) };
  });
}

/** RGB bytes: the largest centred crop of the right proportions or, with `resize`, the middle. */
function fitted(picture, width, height, { resize, resample = "bilinear" }) {
  const sizes = [picture.width, picture.height], wanted = [width, height], ratio = width / height;
  const crop = sizes[0] / sizes[1] >= ratio ? [ratio * sizes[1], sizes[1]] : [sizes[0], sizes[0] / ratio];
  const resized = sizes.map((size, a) =>
    !resize ? wanted[a] : resize.length === 2 ? resize[1 - a] : Math.floor((resize[0] * size) / Math.min(...sizes)));
  const [across, down] = sizes.map((size, a) => {
    const kept = resize ? size : crop[a], from = (size - kept) / 2;
    return windows(size, from, from + kept, resized[a], wanted[a], resample);
  });
  // Each pass rounds to bytes, so their order shows. This is Pillow 13's choice.
  const isTall = sizes[1] - resized[1] > Math.max(0, 2 * (sizes[0] - resized[0]));
  const rgb = new Uint8ClampedArray(3 * width * height);
  (isTall ? downThenAcross : acrossThenDown)(picture, across, down, rgb);
  return rgb;
}

/** The first pixel that any of the windows reads, and the one after the last. */
function span(axis) {
  const reached = axis.filter(({ weights }) => weights.length), last = reached.at(-1);
  return [reached[0].first, last.first + last.weights.length];
}

function acrossThenDown(picture, across, down, rgb) {
  const line = 3 * across.length, narrow = new Uint8ClampedArray(line * picture.height);
  for (let [y, bottom] = span(down); y < bottom; y++) mix(across, picture.row(y), 0, picture.depth, narrow, line * y, 3);
  for (let x = 0; x < line; x += 3) mix(down, narrow, x, line, rgb, x, line);
}

/** Rows come once, from the top, so each is added to all the sums that it has a part in. */
function downThenAcross(picture, across, down, rgb) {
  const { depth } = picture, [left, right] = span(across).map((x) => depth * x);
  const sums = down.map(() => new Int32Array(right).fill(ONE / 2));
  for (let [y, bottom] = span(down); y < bottom; y++) {
    const row = picture.row(y);
    down.forEach(({ first, weights }, n) => {
      if (y < first || y >= first + weights.length) return;
      const weight = weights[y - first], totals = sums[n];
      for (let at = left; at < right; at++) totals[at] += Math.imul(weight, row[at]);
    });
  }
  const line = new Uint8ClampedArray(right);
  sums.forEach((totals, n) => {
    for (let at = left; at < right; at++) line[at] = totals[at] >> 22;
    mix(across, line, 0, depth, rgb, 3 * across.length * n, 3);
  });
}

/** One row or column, whose pixels are `step` bytes apart in `source`, and `stride` in `target`. */
function mix(axis, source, from, step, target, to, stride) {
  for (const { first, weights } of axis) {
    let red = ONE / 2, green = red, blue = red;
    for (let k = 0, at = from + first * step; k < weights.length; k++, at += step) {
      red = (red + Math.imul(weights[k], source[at])) | 0;
      green = (green + Math.imul(weights[k], source[at + 1])) | 0;
      blue = (blue + Math.imul(weights[k], source[at + 2])) | 0;
    }
    (target[to] = red >> 22), (target[to + 1] = green >> 22), (target[to + 2] = blue >> 22);
    to += stride;
  }
}
