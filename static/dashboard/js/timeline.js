// <run-timeline>: chooses which rounds its figure shows. It follows the newest until the user goes back or zooms.
import "./figure.js";

const ROUND_PIXELS = 150; // enough for a round's heading

class RunTimeline extends HTMLElement {
  #first = null; // null follows the newest
  #shown = null;
  #views = 0;

  connectedCallback() {
    this.figure = this.querySelector("live-figure");
    this.slider = this.querySelector("input");
    this.count = this.querySelector("select");
    this.#part("older").onclick = () => this.#show(this.#shown.first - this.#length());
    this.#part("newer").onclick = () => this.#show(this.#shown.first + this.#length());
    this.#part("follow").onclick = () => this.#show(this.#first === null ? this.#shown?.first : null);
    this.slider.oninput = () => this.#show(this.slider.valueAsNumber);
    this.count.onchange = () => this.#show(this.#first);
    this.figure.addEventListener("zoomed", () => this.#hold());
    this.figure.addEventListener("drawn", ({ detail }) => this.#drawn(detail));
    this.figure.addEventListener("drawn", () => fitHeadings(this.figure.firstElementChild), { once: true });
    this.#drawn(null);
    this.#show(null);
  }

  #part(name) {
    return this.querySelector(`[data-part=${name}]`);
  }

  #length() {
    return this.#shown.last - this.#shown.first + 1;
  }

  #show(first, { keepZoom = false } = {}) {
    this.#first = first == null ? null : Math.max(0, first);
    const count = this.count.value || Math.max(2, Math.floor((this.clientWidth - 80) / ROUND_PIXELS));
    this.#part("follow").ariaPressed = this.#first === null;
    if (!keepZoom) this.figure.view = ++this.#views;
    this.figure.source = `${this.figure.dataset.src}?count=${count}&first=${this.#first ?? ""}`;
  }

  #hold() {
    if (this.#first === null && this.#shown) this.#show(this.#shown.first, { keepZoom: true });
  }

  #drawn(shown) {
    this.#shown = shown;
    this.#part("older").disabled = !shown || shown.first === 0;
    this.#part("newer").disabled = !shown || shown.last === shown.newest;
    this.slider.hidden = !shown || this.#length() > shown.newest;
    if (!shown) return;
    this.#part("shown").textContent = this.#length() > 1 ? `Rounds ${shown.first}–${shown.last}` : `Round ${shown.first}`;
    this.slider.max = shown.newest - this.#length() + 1;
    this.slider.value = this.#first ?? shown.first;
  }
}

customElements.define("run-timeline", RunTimeline);
