// A service worker that keeps the page and its model for when there is no network. The server's
// copy always comes first, so a new export shows at once.
const { scope } = registration;
const KEPT = [scope, ...["model.js", "model.wasm"].map((name) => new URL(name, location).href)];
// Opened once, so that a late request cannot bring a deleted cache back.
const CACHE = `prunery ${scope}`, opened = caches.open(CACHE);

oninstall = (event) => event.waitUntil(opened.then((cache) => cache.addAll(KEPT)));

/** Browsers keep a worker whose file is gone, and it would go on to keep the address's next site. */
async function leaveIfWithdrawn() {
  const { ok, status, headers } = await fetch(location, { method: "HEAD", cache: "no-store" });
  // Some servers answer every unknown address with their front page.
  if (status === 404 || (ok && headers.get("Content-Type")?.includes("html")))
    await Promise.all([caches.delete(CACHE), registration.unregister()]);
}

async function keep(url, response) {
  if (response.status === 200) await (await opened).put(url, response);
  if (url === scope) await leaveIfWithdrawn();
}

onfetch = (event) => {
  const url = event.request.url.replace(/[?#].*/, "");
  if (event.request.method !== "GET" || !KEPT.includes(url)) return;
  event.respondWith(fetch(event.request).then(
    (response) => (event.waitUntil(keep(url, response.clone())), response),
    async () => (await (await opened).match(url)) ?? Response.error(),
  ));
};
