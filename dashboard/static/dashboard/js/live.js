// Keeps a page current: fetches it again every `data-refresh` seconds, or when asked, and applies the changes.
import { morph } from "./morph.js";
import { paced } from "./paced.js";

const main = document.getElementById("main");
const broken = new Set();
let timer;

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
  setConnected("page", page !== null);
  if (page && address === location.search) morph(main, page);
  schedule(page ? main.dataset.refresh : 2);
});

async function fetchPage() {
  try {
    const response = await fetch(location.href, { headers: { "X-Refresh": "1" } });
    // Signed out, or what the page shows is deleted: a real load says so.
    if (response.redirected || (response.status >= 400 && response.status < 500)) location.reload();
    if (!response.ok || response.redirected) return null;
    return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("main");
  } catch {
    return null;
  }
}

function schedule(seconds) {
  if (seconds) timer = setTimeout(refresh, seconds * 1000);
}

document.addEventListener("visibilitychange", () => refresh());
schedule(main.dataset.refresh);
