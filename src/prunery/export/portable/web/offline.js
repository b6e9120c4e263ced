// A service worker that keeps the page and its model for when there is no network. The server's
// copy always comes first, so a new export shows at once.
const { scope } = registration;
const KEPT = [scope, ...["model.js", "model.wasm"].map((name) => new URL(name, location).href)];
const opened = () => caches.open(`prunery ${scope}`);

oninstall = (event) => event.waitUntil(opened().then((cache) => cache.addAll(KEPT)));

onfetch = (event) => {
  const url = event.request.url.replace(/[?#].*/, "");
  if (event.request.method !== "GET" || !KEPT.includes(url)) return;
  function keep(response) {
    const copy = response.status === 200 && response.clone();
    if (copy) event.waitUntil(opened().then((cache) => cache.put(url, copy)));
    return response;
  }
  event.respondWith(fetch(event.request).then(keep, async () => (await (await opened()).match(url)) ?? Response.error()));
};
