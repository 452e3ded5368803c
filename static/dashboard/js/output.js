// <worker-output src version>: the end of what the workers printed, or the lines that match a search.
import { atEnd, element } from "./console.js";
import { fetchJson, paced } from "./paced.js";

class WorkerOutput extends HTMLElement {
  static observedAttributes = ["version"];

  #shown = {};
  #update = paced(() => this.#load());

  connectedCallback() {
    if (this.box) return;
    this.box = this.querySelector(".console");
    this.form = this.querySelector("form");
    this.form.oninput = () => this.#update({ now: true });
    this.form.onsubmit = (event) => event.preventDefault();
    this.box.onscroll = () => this.#update();
    document.addEventListener("selectionchange", () => this.#update());
    this.#update({ now: true });
  }

  attributeChangedCallback() {
    if (this.box) this.#update();
  }

  #query() {
    return String(new URLSearchParams(new FormData(this.form)));
  }

  /** New output waits while the user has scrolled up or is selecting. */
  #isBeingRead() {
    const selection = getSelection();
    return !atEnd(this.box) || (!selection.isCollapsed && this.box.contains(selection.anchorNode));
  }

  async #load() {
    const wanted = { query: this.#query(), version: this.getAttribute("version") };
    const asked = wanted.query !== this.#shown.query;
    if (!asked && (wanted.version === this.#shown.version || this.#isBeingRead())) return;
    const reply = await fetchJson(`${this.getAttribute("src")}?${wanted.query}`);
    if (!reply) return void setTimeout(this.#update, 3000);
    if (wanted.query !== this.#query()) return;

    const { q, rank } = this.form.elements;
    const lines = reply.lines.map(([from, text]) => {
      const line = element("", ...marked(text, q.value));
      if (!rank.value) line.dataset.rank = from;
      return line;
    });
    if (reply.more) lines.unshift(element("muted", "Earlier lines: search for them, or use Export."));
    if (!lines.length) lines.push(element("muted", q.value ? "No line matches." : "Nothing has been printed."));
    this.box.replaceChildren(...lines);
    this.box.scrollTop = this.box.scrollHeight;
    this.#shown = wanted;
  }
}

function marked(text, search) {
  if (!search) return [text];
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const mark = (part) => Object.assign(document.createElement("mark"), { textContent: part });
  return text.split(pattern).map((part, index) => (index % 2 ? mark(part) : part));
}

customElements.define("worker-output", WorkerOutput);
