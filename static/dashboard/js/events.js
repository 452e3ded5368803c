// <event-log run after known>: follows the run's websocket from a cursor, and tells the page of events past `known`.
import { atEnd, element } from "./console.js";
import { refresh, setConnected } from "./live.js";
import { fetchJson, paced } from "./paced.js";

const KEPT_AT_END = 2000; // lines
const KEPT_WHILE_READING = 20_000;
const FINAL_CLOSE_CODES = [4401, 4404]; // signed out, and deleted

class EventLog extends HTMLElement {
  #waiting = [];
  #lines = 0;
  #failures = 0;
  #append = paced(() => this.#appendWaiting(), 25);

  connectedCallback() {
    if (this.box) return;
    this.box = this.querySelector(".console");
    this.earlier = this.querySelector("button");
    this.run = this.getAttribute("run");
    this.cursor = Number(this.getAttribute("after"));
    this.earlier.onclick = () => this.#showEarlier();
    this.#connect();
  }

  #connect() {
    const scheme = location.protocol === "https:" ? "wss" : "ws";
    const socket = new WebSocket(`${scheme}://${location.host}/ws/runs/${this.run}/?after=${this.cursor}`);
    socket.onopen = () => {
      this.#failures = 0;
      setConnected("events", true);
    };
    socket.onmessage = ({ data }) => {
      const { events } = JSON.parse(data);
      this.cursor = events.at(-1).seq;
      this.#waiting = this.#waiting.concat(events).slice(-KEPT_WHILE_READING);
      this.#append();
      if (this.cursor > Number(this.getAttribute("known"))) refresh();
    };
    socket.onclose = ({ code }) => {
      if (FINAL_CLOSE_CODES.includes(code)) return refresh();
      setConnected("events", false);
      setTimeout(() => this.#connect(), Math.min(5000, 250 * 2 ** this.#failures++));
    };
  }

  #appendWaiting() {
    const following = atEnd(this.box);
    const most = following ? KEPT_AT_END : KEPT_WHILE_READING;
    const events = this.#waiting.splice(0).slice(-most);
    if (!events.length) return;
    // So many came that some are never shown: what is above them goes too, so the log has no hole.
    if (events.length === most) this.#trim(0);
    this.box.append(this.#block(events));
    this.#trim(most);
    this.earlier.hidden = this.#firstSeq() === 1;
    if (following) this.box.scrollTop = this.box.scrollHeight;
  }

  #trim(most) {
    let first;
    while ((first = this.box.firstElementChild) && this.#lines - first.childElementCount >= most) {
      this.#lines -= first.childElementCount;
      first.remove();
    }
  }

  #firstSeq() {
    return Number(this.box.querySelector("[data-seq]").dataset.seq);
  }

  async #showEarlier() {
    const before = this.#firstSeq();
    const reply = await fetchJson(`/runs/${this.run}/events/?before=${before}`);
    if (!reply?.events.length || before !== this.#firstSeq()) return;
    const block = this.#block(reply.events);
    this.box.prepend(block);
    this.box.scrollTop = block.offsetHeight - this.box.clientHeight / 2;
    this.earlier.hidden = this.#firstSeq() === 1;
  }

  /** Lines are added and dropped in blocks, which keeps layout cheap at a thousand events a second. */
  #block(events) {
    this.#lines += events.length;
    const lines = events.map((event) => {
      const failed = event.error || event.data.state === "FAILED";
      const line = element(failed ? "failed" : event.data.warning ? "warning" : event.kind, event.line);
      line.dataset.seq = event.seq;
      return line;
    });
    return element("block", ...lines);
  }
}

customElements.define("event-log", EventLog);
