// <sample-slider kind unit label base files version>: one of a series of images or texts, chosen by a slider.
// `files` is JSON: [number, name] for each. It follows the newest until the slider is moved away from it.
import { paced } from "./paced.js";

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

class SampleSlider extends HTMLElement {
  static observedAttributes = ["files", "version"];

  #files = [];
  #chosen = null; // a number, or null for the newest
  #tag = null;
  #image = make("img", { hidden: true });
  #text = make("pre", { tabIndex: 0 });
  #slider = make("input", { type: "range", min: 0 });
  #link = make("a", { download: "", title: "Download this file" });
  #show = paced(() => this.#load(), 2000);

  connectedCallback() {
    const row = make("div", { className: "sample-step" });
    row.append(this.#slider, this.#link);
    this.replaceChildren(this.#image, this.#text, row);
    this.#image.alt = this.getAttribute("label");
    this.#slider.ariaLabel = `${this.getAttribute("unit") || "number"} of ${this.#image.alt}`;
    this.#slider.oninput = () => {
      const index = this.#slider.valueAsNumber;
      this.#chosen = index === this.#files.length - 1 ? null : this.#files[index][0];
      this.#show({ now: true });
    };
    this.#image.onload = () => this.#image.classList.toggle("tiny", this.#image.naturalWidth < 200);
    this.#image.onerror = () => this.#say("This file is no image that can be shown.");
  }

  attributeChangedCallback(name) {
    if (name === "files") {
      this.#files = JSON.parse(this.getAttribute("files"));
      const index = this.#chosen === null ? -1 : this.#files.findIndex(([number]) => number >= this.#chosen);
      this.#slider.max = this.#files.length - 1;
      this.#slider.value = index < 0 ? this.#slider.max : index;
      this.#slider.hidden = this.#files.length === 1;
    }
    this.#show({ now: name === "files" });
  }

  async #load() {
    if (!this.#files.length) return;
    const [number, name] = this.#files[this.#slider.valueAsNumber];
    const [base, unit] = [this.getAttribute("base"), this.getAttribute("unit")];
    const path = name.split("/").map(encodeURIComponent).join("/");
    const caption = unit ? `${unit} ${number.toLocaleString("en")}` : name.split("/").at(-1);
    this.#link.href = `${base}files/${path}`;
    this.#link.textContent = this.#slider.ariaValueText = caption;

    // A job may write the same file again, so its tag is asked for each time.
    const url = `${base}samples/${path}`;
    const isText = this.getAttribute("kind") === "text";
    const response = await fetch(url, { method: isText ? "GET" : "HEAD" }).catch(() => null);
    if (!response) return;
    if (!response.ok) return this.#say("This file cannot be shown. Download it instead.");
    const tag = `${url}?v=${encodeURIComponent(response.headers.get("ETag"))}`;
    const content = await response.text();
    if (tag === this.#tag) return;
    if (isText) this.#say(content);
    else [this.#image.src, this.#image.hidden, this.#text.hidden] = [tag, false, true];
    this.#tag = tag;
  }

  #say(text) {
    [this.#text.textContent, this.#text.hidden, this.#image.hidden, this.#tag] = [text, false, true, null];
  }
}

customElements.define("sample-slider", SampleSlider);
