// Shows what the form would rent, and the hourly total on its button.
import { paced } from "./paced.js";

const form = document.getElementById("settings");
const panel = document.getElementById("offers");
const start = form.querySelector(".submit-bar .primary");
const label = start.textContent;

const search = paced(async () => {
  let html = '<p class="notice warning">The offers could not be fetched.</p>';
  try {
    const response = await fetch(panel.dataset.url, { method: "POST", body: new FormData(form) });
    if (response.ok && !response.redirected) html = await response.text();
  } catch {}
  panel.innerHTML = html;
  showTotal();
});

function showTotal() {
  const hourly = !panel.hidden && panel.querySelector("#quote")?.dataset.hourly;
  start.textContent = hourly ? `Rent for $${hourly}/h and start` : label;
}

function update() {
  panel.hidden = form.elements.backend.value !== "vast";
  showTotal();
  if (!panel.hidden) search({ now: true });
}

form.querySelector("[data-group=Renting]").after(panel);
for (const group of form.querySelectorAll("[data-group=Renting], [data-group=Machines]")) {
  group.addEventListener("change", update);
}
form.elements.nodes.addEventListener("change", update);
update();
