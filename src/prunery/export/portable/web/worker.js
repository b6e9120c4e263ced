// The model has a thread of its own, so that the page still answers while it works. The page
// decodes the photos: opened from a disk, WebKit lets a worker read no File or Blob.
const TOP_CLASSES = 5;
let model;

const jobs = {
  async load({ library, wasm }) {
    model = await (await import(library)).load(wasm);
    return model.classes;
  },

  classify(picture) {
    const start = performance.now(), input = model.prepare(picture);
    const resized = performance.now(), outputs = model.run(input);
    const times = { resizing: resized - start, running: performance.now() - resized };
    picture.close?.();
    const top = model.rank(outputs).slice(0, TOP_CLASSES);
    top[0].sure = model.isSure(top[0], input);
    return { top, times };
  },
};

onmessage = async ({ data: { id, job, given } }) => {
  try {
    postMessage({ id, value: await jobs[job](given) });
  } catch (error) {
    postMessage({ id, problem: error.message });
  }
};
