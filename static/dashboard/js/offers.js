// Shows what the form would rent, and the hourly total on its button.
// The button sends the price that it shows, and the server asks again if the fields come to more.
import { paced } from "./paced.js";

const form = document.getElementById("settings");
const panel = document.getElementById("offers");
const start = form.elements.shown_hourly;
let pressed = false;

const search = paced(async () => {
  let html = '<p class="notice warning">The offers could not be fetched.</p>';
  const body = new FormData(form);
  body.delete("job");
  try {
    const response = await fetch(panel.dataset.url, { method: "POST", body });
    if (response.ok && !response.redirected) html = await response.text();
  } catch {}
  panel.innerHTML = html;
  showTotal();
});

function showTotal() {
  if (pressed) return;
  start.value = (!panel.hidden && panel.querySelector("#quote")?.dataset.hourly) || "";
  start.textContent = start.value ? `Rent for $${start.value}/h and start` : "Start training";
}

function update() {
  panel.hidden = form.elements.backend.value !== "vast";
  if (panel.hidden) showTotal();
  else search({ now: true });
}

function letGo() {
  if (!pressed) return;
  pressed = false;
  setTimeout(showTotal); // after the click has sent the form
}

// Pressing the button leaves a field, which starts a search. Its price must not slip in under the finger.
start.addEventListener("pointerdown", () => (pressed = true));
for (const type of ["click", "contextmenu", "pointercancel"]) addEventListener(type, letGo);

form.querySelector("[data-group=Renting]").after(panel);
form.addEventListener("change", update);
update();
