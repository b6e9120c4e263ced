// The model has a thread of its own, so that the page still answers while it works.
const TOP_CLASSES = 5, PREVIEW_SIDE = 1024;
let model, decode, latest;

const jobs = {
  async load({ module, wasm }) {
    try {
      const library = await import(`data:text/javascript;charset=utf-8,${encodeURIComponent(module)}`);
      [model, decode] = [await library.load(wasm), library.decode];
    } catch (error) {
      console.error(error);
      throw new Error("Its files are damaged, or this browser is too old for it. Get the page again, or update the browser.");
    }
    // A first run is slow, and shows whether this model takes pictures at all.
    model.predict({ data: Uint8Array.from({ length: 3 * 64 * 64 }, (_, n) => 37 * n), width: 64, height: 64 });
    return model.classes;
  },

  async photo(file, id) {
    const picture = await decode(file).catch(() => {
      throw new Error(`${file.name} is not a picture that this browser reads. Try a JPEG, PNG or WebP file.`);
    });
    try {
      if (id !== latest) return null;
      const scale = Math.min(1, PREVIEW_SIDE / Math.max(picture.width, picture.height));
      const [resizeWidth, resizeHeight] = [picture.width, picture.height].map((side) => Math.ceil(scale * side));
      const answer = classify(picture);
      return { ...answer, preview: await createImageBitmap(picture, { resizeWidth, resizeHeight, resizeQuality: "medium" }) };
    } finally {
      picture.close();
    }
  },

  frame(picture) {
    try {
      return classify(picture);
    } finally {
      picture.close();
    }
  },
};

function classify(picture) {
  const start = performance.now(), input = model.prepare(picture);
  const resized = performance.now(), outputs = model.run(input);
  const times = { resizing: resized - start, running: performance.now() - resized };
  return { top: model.rank(outputs).slice(0, TOP_CLASSES), times };
}

onmessage = async ({ data: { id, job, given } }) => {
  latest = id;
  try {
    postMessage({ id, value: await jobs[job](given, id) });
  } catch (error) {
    postMessage({ id, problem: error.message });
  }
};
