// <live-figure src version>: draws the Plotly figure at `src` while in view, and again when `version` changes.
import { fetchJson, paced } from "./paced.js";

const RETRY_MS = 3000;
const PLOTLY_URL = document.getElementById("plotly").href;
const LOG_ICON = {
  width: 24,
  height: 24,
  path: "M2 2h2v18h18v2H2zM6 18C7 9 12 5 22 4v2.5C13.5 7.5 9.5 10.5 8.5 18z",
};

const sight = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.target.seen(entry.isIntersecting)),
  { rootMargin: "100px" },
);
const sizes = new ResizeObserver((entries) => entries.forEach((entry) => entry.target.resized()));

let plotlyLoaded;

/** Plotly takes seconds to start on a slow machine, so it does that while the first figures are fetched. */
function loadPlotly() {
  return (plotlyLoaded ??= new Promise((resolve) => {
    const script = document.createElement("script");
    script.src = PLOTLY_URL;
    script.onload = () => resolve(true);
    script.onerror = () => resolve((plotlyLoaded = null));
    document.head.append(script);
  }));
}

class LiveFigure extends HTMLElement {
  static observedAttributes = ["src", "version"];

  /** Names the view, if not by its address: the zoom is kept while it stays the same. */
  view = null;

  #plot = document.createElement("div");
  #visible = false;
  #drawn = null;
  #width = 0;
  #logarithmic = false;
  #source = null;
  #update = paced(() => this.#draw());

  /** Takes the place of `src`, for a script that chooses what is shown. */
  set source(url) {
    this.#source = url;
    this.#update({ now: true });
  }

  connectedCallback() {
    this.replaceChildren(this.#plot);
    sight.observe(this);
    sizes.observe(this);
  }

  disconnectedCallback() {
    sight.unobserve(this);
    sizes.unobserve(this);
    queueMicrotask(() => this.isConnected || window.Plotly?.purge(this.#plot));
  }

  attributeChangedCallback(name) {
    this.#update({ now: name === "src" });
  }

  seen(visible) {
    this.#visible = visible;
    this.#update({ now: true });
  }

  resized() {
    if (!this.#drawn || !this.clientWidth || this.clientWidth === this.#width) return;
    this.#width = this.clientWidth;
    Plotly.relayout(this.#plot, { width: this.#width });
  }

  async #draw() {
    const url = this.#source ?? this.getAttribute("src");
    const wanted = `${url} ${this.getAttribute("version")}`;
    if (!this.#visible || !url || wanted === this.#drawn) return;
    const [figure, loaded] = await Promise.all([fetchJson(url), loadPlotly()]);
    if (!this.isConnected) return;
    if (!figure || !loaded) return void setTimeout(this.#update, RETRY_MS);

    this.#width = this.clientWidth;
    Object.assign(figure.layout, { uirevision: this.view ?? url, width: this.#width });
    figure.layout.height ??= this.clientHeight;
    if (this.hasAttribute("scalable") && figure.data.length) this.#offerLogScale(figure);
    await Plotly.react(this.#plot, figure);
    if (!this.#drawn) this.#listen();
    this.#drawn = wanted;
    this.dispatchEvent(new CustomEvent("drawn", { detail: figure.layout.meta }));
  }

  #offerLogScale({ layout, config }) {
    layout.yaxis.type = this.#logarithmic ? "log" : "linear";
    if (this.#logarithmic) delete layout.yaxis.range; // Plotly would read it as powers of ten
    config.modeBarButtonsToAdd = [this.#logButton];
  }

  #logButton = {
    name: "log",
    title: "Logarithmic scale",
    icon: LOG_ICON,
    click: () => {
      this.#logarithmic = !this.#logarithmic;
      Plotly.relayout(this.#plot, { "yaxis.type": this.#logarithmic ? "log" : "linear", "yaxis.autorange": true });
    },
  };

  #listen() {
    this.#plot.on("plotly_click", ({ points: [point] }) => {
      // A path, or the id of a run.
      const target = String(point.customdata ?? "");
      if (target) location.assign(target.startsWith("/") ? target : `/runs/${target}/`);
    });
    this.#plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.dispatchEvent(new Event("zoomed"));
    });
  }
}

customElements.define("live-figure", LiveFigure);
