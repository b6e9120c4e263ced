const $ = (selector) => document.querySelector(selector);
const video = $("video"), canvas = $("canvas");
const NAMED_CLASSES = 20, TIMED_FRAMES = 15, PREVIEW_SIDE = 1024;

// The model

const worker = new Worker(URL.createObjectURL(new Blob([$("#worker").text], { type: "text/javascript" })));
const pending = new Map();
let asked = 0;

const ask = (job, given, transfer) => new Promise((resolve, reject) => {
  pending.set(++asked, { resolve, reject });
  worker.postMessage({ id: asked, job, given }, transfer);
});
worker.onmessage = ({ data: { id, value, problem } }) => {
  if (problem === undefined) pending.get(id).resolve(value);
  else pending.get(id).reject(new Error(problem));
  pending.delete(id);
};
const workerFailed = new Promise((_, reject) => {
  worker.onerror = () => reject(new Error("This browser or this site does not let the page run it. Try another."));
});

const isInPage = (url) => url.startsWith("data:");

async function download(url, as) {
  if (location.protocol === "file:" && !isInPage(url))
    throw new Error("This page needs a web server. For one that opens by double click, export with --out page.html.");
  function lost() {
    throw new Error(isInPage(url) ? "This file is damaged. Get it again." : "The connection failed. Check it, and reload the page.");
  }
  // Or the browser may answer from its cache, with an earlier export's model.
  const response = await fetch(url, { cache: "no-cache" }).catch(lost);
  if (response.status === 404) throw new Error(`The server has no ${url}, which belongs beside this page.`);
  if (!response.ok) throw new Error(`The server did not send ${url} (status ${response.status}). Try again later.`);
  return response[as]().catch(lost);
}

function unusable(error) {
  console.error(error);
  throw new Error("Its files are damaged, or this browser is too old for it. Get the page again, or update the browser.");
}

/** Starts the model in the worker, and returns its module. */
async function loadModel() {
  // The files come last, so that the page shows while they arrive.
  await new Promise((parsed) => addEventListener("DOMContentLoaded", parsed));
  if (!$("#files")) throw new Error("Only a part of this page arrived. Get it again.");
  const urls = $("#files").dataset;
  const [code, wasm] = await Promise.all([download(urls.module, "text"), download(urls.wasm, "arrayBuffer")]);
  const library = `data:text/javascript;charset=utf-8,${encodeURIComponent(code)}`;
  const [module, classes] = await Promise.all([import(library), ask("load", { library, wasm }, [wasm])]).catch(unusable);
  // A first run is slow, and shows whether this model takes pictures at all.
  await ask("classify", { data: Uint8Array.from({ length: 3 * 64 * 64 }, (_, n) => 37 * n), width: 64, height: 64 });
  const more = classes.length > NAMED_CLASSES ? ` and ${classes.length - NAMED_CLASSES} more` : "";
  $("#classes").textContent = `It chooses among: ${classes.slice(0, NAMED_CLASSES).join(", ")}${more}.`;
  if (!isInPage(urls.wasm)) keepOffline().catch(console.warn);
  return module;
}

async function keepOffline() {
  if (!navigator.serviceWorker) return;
  const { installing, waiting, active } = await navigator.serviceWorker.register("offline.js", { scope: location.pathname });
  const keeper = active ?? waiting ?? installing;
  (keeper.onstatechange = () => ($("#offline").hidden = keeper.state !== "activated"))();
}

const loaded = Promise.race([loadModel(), workerFailed]).catch((error) => {
  throw new Error(`The model did not load. ${error.message}`);
});

// What is shown

function showWorking(words) {
  $("#working").textContent = words;
}

function showPicture(element) {
  for (const each of [$("#hint"), canvas, video]) each.hidden = each !== element;
}

function showPhoto(picture) {
  const scale = Math.min(1, PREVIEW_SIDE / Math.max(picture.width, picture.height));
  [canvas.width, canvas.height] = [picture.width, picture.height].map((side) => Math.ceil(scale * side));
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  showPicture(canvas);
}

function showAnswer(top) {
  // A screen reader speaks at every change.
  const [{ label = "", sure = true } = {}] = top;
  const words = { "#label": sure ? label : "Not sure", "#guess bdi": sure ? "" : label };
  for (const [place, text] of Object.entries(words)) if ($(place).textContent !== text) $(place).textContent = text;
  $("#guess").hidden = sure;
  $("#bars").classList.toggle("unsure", !sure);
  $("#bars").replaceChildren(...top.map(({ label, probability }) => {
    const bar = $("#bar").content.firstChild.cloneNode(true), share = `${(100 * probability).toFixed(1)}%`;
    bar.firstChild.textContent = label;
    bar.lastChild.textContent = share;
    bar.style.setProperty("--share", share);
    return bar;
  }));
}

/** Both figures are parts of the same runs. Some browsers' clocks count only whole milliseconds. */
function showTime(subject, runs) {
  function mean(part) {
    const ms = runs.reduce((total, run) => total + run[part], 0) / runs.length;
    return ms < 0.05 ? "under 1\u00a0ms" : `${ms.toFixed(1)}\u00a0ms`;
  }
  $("#time").textContent = `${subject}: ${mean("running")} in the model, plus ${mean("resizing")} to resize.`;
}

// What the user asks for

let current = new AbortController();

/** Ends whatever went before, so that no late answer or error of its can show. */
async function begin(task) {
  current.abort();
  const { signal } = (current = new AbortController());
  const stillWanted = async (promise) => {
    const value = await promise;
    signal.throwIfAborted();
    return value;
  };
  $("#error").hidden = true;
  $("#time").textContent = "";
  showAnswer([]);
  showPicture($("#hint"));
  showWorking("Loading the model…");
  try {
    await stillWanted(loaded);
    await task?.(stillWanted, signal);
    if (!signal.aborted) showWorking("");
  } catch (error) {
    if (signal.aborted) return;
    current.abort();
    showWorking("");
    showPicture($("#hint"));
    showAnswer([]);
    $("#time").textContent = "";
    $("#error").textContent = error.message;
    $("#error").hidden = false;
  }
}

const takePhoto = (file, ifNone) => begin(async (stillWanted) => {
  if (!file) throw new Error(ifNone);
  $("#which").hidden = true;
  showPicture(null);
  showWorking("Looking at the photo…");
  const picture = await stillWanted((await loaded).decode(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser reads. Try a JPEG, PNG or WebP file.`);
  }));
  showPhoto(picture);
  const { top, times } = await stillWanted(ask("classify", picture, [picture]));
  showAnswer(top);
  showTime("This photo", [times]);
});

const CAMERA_PROBLEMS = {
  NotAllowedError: "The camera was refused. Allow it for this page, by the icon in the address bar or in your device's settings, and start it again.",
  NotFoundError: "No camera was found.",
  OverconstrainedError: "That camera is no longer there.",
};
const isSide = (choice) => choice === "user" || choice === "environment";
let isFilming = false;

function showFilming(is) {
  isFilming = is;
  $("#camera").textContent = is ? "Stop the camera" : "Start the camera";
}

async function openCamera(choice) {
  if (!navigator.mediaDevices)
    throw new Error("Browsers give the camera only to pages at an https:// address. You can still choose a photo.");
  const wanted = isSide(choice) ? { facingMode: choice } : { deviceId: { exact: choice } };
  return navigator.mediaDevices.getUserMedia({ video: wanted }).catch(({ name }) => {
    const problem = CAMERA_PROBLEMS[name] ?? "The camera did not start. Another program may be using it.";
    throw new Error(`${problem} You can still choose a photo.`);
  });
}

/** A computer has no camera on the side that was asked for, so its cameras go by their names. */
function showCameras({ facingMode, deviceId }, devices) {
  const cameras = devices.filter((each) => each.kind === "videoinput");
  if (facingMode !== $("#which").value && cameras.some((each) => each.deviceId === deviceId))
    $("#which").replaceChildren(...cameras.map((each, n) =>
      new Option(each.label || `Camera ${n + 1}`, each.deviceId, false, each.deviceId === deviceId)));
  // Only the view is a mirror: the model gets the frame as it is.
  video.classList.toggle("mirrored", facingMode !== "environment");
}

const film = () => begin(async (stillWanted, signal) => {
  showFilming(true);
  // It stays if this camera fails, since another may work.
  $("#which").hidden = false;
  signal.addEventListener("abort", () => showFilming(false));
  showPicture(null);
  showWorking("Waiting for the camera…");
  const stream = await openCamera($("#which").value), [track] = stream.getVideoTracks();
  if (signal.aborted) return track.stop();
  signal.addEventListener("abort", () => (track.stop(), (video.srcObject = null)));
  track.onended = () => begin(() => {
    throw new Error("The camera stopped. It may have been unplugged, or taken by another program.");
  });
  showCameras(track.getSettings(), await stillWanted(navigator.mediaDevices.enumerateDevices()));
  video.srcObject = stream;
  showPicture(video);
  await stillWanted(video.play());
  for (let runs = []; ; ) {
    await stillWanted(new Promise((shown) => video.requestVideoFrameCallback(shown)));
    const frame = await stillWanted(createImageBitmap(video));
    const { top, times } = await stillWanted(ask("classify", frame, [frame]));
    runs = [times, ...runs].slice(0, TIMED_FRAMES);
    showWorking("");
    showAnswer(top);
    showTime("Each frame", runs);
  }
});

$("#choose").onclick = () => $("#file").click();
$("#file").onchange = ({ target }) => {
  if (target.files.length) takePhoto(target.files[0]);
  // Or the same file could not be chosen twice.
  target.value = "";
};
$("#camera").onclick = () => (isFilming ? begin() : film());
$("#which").onchange = film;
onkeydown = ({ key }) => void (key === "Escape" && isFilming && begin());
document.onpaste = ({ clipboardData }) =>
  void takePhoto(clipboardData.files[0], "That is no picture. Copy the picture itself, then paste it here.");
ondragover = ondragleave = ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") takePhoto(event.dataTransfer.files[0], "That is not a file. Save the picture, then drop the file here.");
};
loaded.catch(() => ($("#controls").hidden = $("#stage").hidden = true));
begin();
