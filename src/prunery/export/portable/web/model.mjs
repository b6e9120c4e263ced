// Runs model.wasm, in a browser or in Node. It is the same for every model.

/** `source` is the URL or the bytes of model.wasm. */
export async function load(source = new URL("model.wasm", import.meta.url)) {
  const module = await WebAssembly.compile(await read(source));
  const section = (name) => new Blob(WebAssembly.Module.customSections(module, name));
  const facts = JSON.parse(await section("facts").text());
  const inflated = section("tables").stream().pipeThrough(new DecompressionStream("deflate"));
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

  /** `picture` is an image, a canvas, a video, an ImageBitmap, or `{ data, width, height }`. */
  function predict(picture) {
    if (output.length > facts.outputShape[0]) throw new Error("The model gives maps, not class scores.");
    const chances = Array.from(run(prepare(picture)));
    if (!chances.every(Number.isFinite)) throw new Error("The model's outputs are NaN or infinite.");
    // A single output speaks for the second of two classes.
    if (chances.length === 1) chances.unshift(facts.ending === "logits" ? 0 : 1 - chances[0]);
    const index = chances.reduce((best, each, n) => (each > chances[best] ? n : best), 0);
    const top = chances[index];
    const probability = facts.ending === "logits" ? 1 / sum(chances.map((each) => Math.exp(each - top))) : top;
    return { label: facts.classes[index], probability, index };
  }

  return { run, prepare, predict, classes: facts.classes, inputShape: facts.inputShape };
}

/** In a browser, a File or Blob as a picture: upright, and like Pillow with no colour profile. */
export function decode(file) {
  return createImageBitmap(file, { colorSpaceConversion: "none" });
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
  const [across, down] = sizes.map((size, a) => {
    const from = (size - crop[a]) / 2;
    if (!resize) return windows(size, from, from + crop[a], wanted[a], wanted[a], resample);
    const resized = resize.length === 2 ? resize[1 - a] : Math.floor((resize[0] * size) / Math.min(...sizes));
    return windows(size, 0, size, resized, wanted[a], resample);
  });
  const narrow = new Uint8ClampedArray(3 * width * picture.height);
  const reached = down.filter(({ weights }) => weights.length), last = reached.at(-1);
  for (let y = reached[0].first; y < last.first + last.weights.length; y++)
    mix(across, picture.row(y), 0, picture.depth, narrow, 3 * width * y, 3);
  const rgb = new Uint8ClampedArray(3 * width * height);
  for (let x = 0; x < width; x++) mix(down, narrow, 3 * x, 3 * width, rgb, 3 * x, 3 * width);
  return rgb;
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
