// Shows an answer as Markdown, which the server reads into a tree.
//
// Text that the server has not read yet follows as plain text, so an answer never waits for it.

import { call } from "./api.js";
import { copyButton } from "./copy.js";
import { element, setText } from "./dom.js";

const REST_MS = 400; // between two readings of an answer that is growing
const RETRY_MS = 5000;
const TIMEOUT_MS = 10_000;
const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 blockquote ul ol li hr br em strong s code a table thead tbody tr th td"
    .split(" "),
);
const CONTINUED = "p, h3, h4, h5, h6, blockquote, ul, ol, li, .code, pre, pre > code";

const waiting = new Set();
let isReading = false;

export class Markdown {
  node = element("div", { className: "markdown" });
  #tail = element("span", { className: "plain" });
  #text = "";
  #read = ""; // the part of the text that the blocks show
  #blocks = []; // each with its JSON and its element
  #restUntil = 0;
  #timer = null;
  #isRefused = false;

  constructor() {
    this.node.append(this.#tail);
  }

  /** Shows a text, which is the earlier one or goes on from it. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    setText(this.#tail, text.slice(this.#read.length));
    this.#queue();
  }

  #queue() {
    if (this.#timer || this.#isRefused || this.#text.trimEnd() === this.#read) return;
    this.#timer = setTimeout(() => {
      waiting.add(this);
      readWaiting();
    }, this.#restUntil - performance.now());
  }

  /** Has the server read the text as it is now. If that fails, the text is shown as it came. */
  async read() {
    const [text, started] = [this.#text.trimEnd(), performance.now()];
    let rest = RETRY_MS;
    try {
      const signal = AbortSignal.timeout(TIMEOUT_MS);
      const { blocks } = await (await call("page/markdown", { body: { text }, signal })).json();
      this.#draw(text, blocks);
      rest = Math.max(REST_MS, 2 * (performance.now() - started));
    } catch (error) {
      this.#isRefused = error.status === 400 || error.status === 413;
      if (this.#isRefused && this.#read) this.#draw("", []);
    }
    this.#restUntil = performance.now() + rest;
    this.#timer = null;
    this.#queue();
  }

  /** Replaces only the blocks that have changed, so that the others keep selection and focus. */
  #draw(text, blocks) {
    this.#tail.remove();
    for (const { node } of this.#blocks.splice(blocks.length)) node.remove();
    blocks.forEach((block, index) => {
      const [json, old] = [JSON.stringify(block), this.#blocks[index]];
      if (old?.json === json) return;
      const node = old && extend(old.node, block) ? old.node : build(block);
      if (!old) this.node.append(node);
      else if (old.node !== node) old.node.replaceWith(node);
      this.#blocks[index] = { json, node };
    });
    this.#read = text;
    this.#tail.textContent = this.#text.slice(text.length).trimEnd();
    let end = this.node;
    const hasClosedCode = text.endsWith("\n```");
    while (!hasClosedCode && end.lastChild?.matches?.(CONTINUED)) end = end.lastChild;
    end.append(this.#tail);
  }
}

/** Reads one text at a time, the newest first, which leaves connections for answers and polls. */
async function readWaiting() {
  if (isReading) return;
  isReading = true;
  while (waiting.size) {
    const view = [...waiting].at(-1);
    waiting.delete(view);
    if (view.node.isConnected) await view.read();
  }
  isReading = false;
}

function build(node) {
  if (typeof node === "string") return new Text(node);
  const { tag, children = [], href, align, start } = node;
  if (tag === "pre") return codeBlock(node);
  if (!TAGS.has(tag)) return new Text("");
  // An answer's headings come below the page's own two levels.
  const name = tag.replace(/^h(\d)$/, (_, level) => `h${Math.min(6, Number(level) + 2)}`);
  const made = element(name, {}, ...children.map(build));
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) {
    Object.assign(made, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }
  if (start !== undefined) made.start = start;
  if (align) made.style.textAlign = align;
  return tag === "table" ? element("div", { className: "scrolls", tabIndex: 0 }, made) : made;
}

const codeOf = (block) => block.children[0].replace(/\n$/, "");

function codeBlock(block) {
  const code = element("code", {}, element("span", {}, codeOf(block)));
  const language = element("span", { className: "language" }, block.language ?? "");
  const copier = copyButton("Copy code", () => code.firstChild.textContent);
  const head = element("div", { className: "row" }, language, copier);
  return element("div", { className: "code" }, head, element("pre", { tabIndex: 0 }, code));
}

/** Updates a block of code in place, so that it can be scrolled and copied while it grows. */
function extend(node, block) {
  if (block.tag !== "pre" || node.className !== "code") return false;
  setText(node.querySelector(".language"), block.language ?? "");
  setText(node.querySelector("code").firstChild, codeOf(block));
  return true;
}
