// What every page shares: live updates, filters, menus, dialogs and local times.
import { refresh } from "./live.js";

const CLOCK = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

customElements.define(
  "local-time",
  class extends HTMLElement {
    static observedAttributes = ["when"];

    attributeChangedCallback(name, before, when) {
      this.textContent = CLOCK.format(new Date(when));
    }
  },
);

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu === except;
}

function applyFilters(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  // A sort by one metric makes no sense once another is chosen.
  const [, sortedBy] = /:(.*)/.exec(query.get("sort")) ?? [];
  if (sortedBy && sortedBy !== query.get("metric")) query.delete("sort");
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  refresh({ now: true });
}

addEventListener("click", ({ target }) => {
  closeMenus(target.closest("a") ? null : target.closest(".menu"));
  if (target.dataset.opens) document.getElementById(target.dataset.opens).showModal();
  if (target.matches("[data-closes]")) target.closest("dialog").close();
});

addEventListener("focusin", ({ target }) => closeMenus(target.closest(".menu")));

addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    event.target.closest(".menu")?.querySelector("summary").focus();
    closeMenus();
  }
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-filters]")) applyFilters(target.form);
});

addEventListener("change", ({ target }) => {
  // What was chosen for one metric, or for some runs, does not hold for others.
  for (const name of target.dataset.clears?.split(" ") ?? []) {
    const field = target.form.elements[name];
    if (field) field.value = "";
  }
  if (target.dataset.lands) target.form.action = `#${target.dataset.lands}`;
  if (target.matches("[data-submits]")) target.form.requestSubmit();
});

// A checkbox has only one form, which is the one that compares. Others borrow its ticks.
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("[data-takes-ticks]")) return;
  for (const label of new FormData(document.forms.compare).getAll("runs")) formData.append("runs", label);
});

// A second click on a button that starts something must not start it twice.
const sent = new Set();
addEventListener("pageshow", () => sent.clear());
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (sent.has(event.target)) return event.preventDefault();
  sent.add(event.target);
  setTimeout(() => sent.delete(event.target), 10_000);
});
