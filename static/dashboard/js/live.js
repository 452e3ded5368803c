// Keeps a page current: fetches it again every `data-refresh` seconds, or when asked, and applies the changes.
import { morph } from "./morph.js";
import { paced } from "./paced.js";

const main = document.getElementById("main");
const broken = new Set();
let timer;
let leaving = false;

export function setConnected(link, connected) {
  if (connected) broken.delete(link);
  else broken.add(link);
  document.getElementById("connection").hidden = broken.size === 0;
}

export const refresh = paced(async () => {
  if (document.hidden || !main.dataset.refresh) return;
  clearTimeout(timer);
  const address = location.search;
  const page = await fetchPage();
  if (page || !leaving) setConnected("page", page !== null);
  if (page && address === location.search) morph(main, page);
  schedule(page ? main.dataset.refresh : 2);
});

async function fetchPage() {
  try {
    const response = await fetch(location.href, { headers: { "X-Refresh": "1" } });
    // Signed out, or what the page shows is deleted: a real load says so.
    const gone = response.redirected || (response.status >= 400 && response.status < 500);
    if (gone && !leaving) location.reload();
    if (!response.ok || response.redirected) return null;
    return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("main");
  } catch {
    return null;
  }
}

function schedule(seconds) {
  if (seconds) timer = setTimeout(refresh, seconds * 1000);
}

// A form that deletes or signs out is on its way to the next page, and a reload would cut that short.
addEventListener("submit", ({ target }) => (leaving ||= target.method === "post"));
addEventListener("pageshow", () => (leaving = false));
document.addEventListener("visibilitychange", () => refresh());
schedule(main.dataset.refresh);
