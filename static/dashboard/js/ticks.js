// Keeps a list's ticks while it is filtered, sorted and paged. Those whose rows are gone stand above the table.
const KEY = `ticks ${location.pathname}`;

// A fresh visit starts without ticks, unlike a reload, Back, or a link to another view of the same list.
const [pageLoad] = performance.getEntriesByType("navigation");
const cameFromHere = document.referrer.split("?")[0] === location.origin + location.pathname;
if (pageLoad.type === "navigate" && !cameFromHere) sessionStorage.removeItem(KEY);
const ticked = new Set(JSON.parse(sessionStorage.getItem(KEY)));

function spareBox(id) {
  const label = document.getElementById("spare-tick").content.firstElementChild.cloneNode(true);
  label.control.value = id;
  label.append(id);
  return label;
}

function show() {
  const form = document.forms.compare;
  if (!form) return; // there is no list until there is an experiment
  const rowless = new Set(ticked);
  for (const box of document.querySelectorAll("td [form=compare]")) box.checked = rowless.delete(box.value);
  for (const box of form.querySelectorAll("input")) rowless.delete(box.value) || box.parentElement.remove();
  form.append(...[...rowless].map(spareBox));
  form.hidden = !form.querySelector("input");
}

addEventListener("change", ({ target }) => {
  if (!target.matches("[form=compare]")) return;
  if (target.checked) ticked.add(target.value);
  else ticked.delete(target.value);
  sessionStorage.setItem(KEY, JSON.stringify([...ticked]));
  show();
});

// Ticks that a button has acted on are used up.
addEventListener("submit", ({ target }) => target.method === "post" && sessionStorage.removeItem(KEY));

new MutationObserver(show).observe(document.getElementById("main"), { childList: true, subtree: true });
show();
