// A button that copies text.

import { announce, button, element } from "./dom.js";

const CONFIRM_MS = 1500;

export function copyButton(name, textOf) {
  const copier = button("Copy", onclick, { ariaLabel: name });
  async function onclick() {
    copier.textContent = (await copy(textOf())) ? "Copied" : "Could not copy";
    announce(copier.textContent);
    setTimeout(() => (copier.textContent = "Copy"), CONFIRM_MS);
  }
  return copier;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, browsers offer the clipboard only to localhost.
    const focused = document.activeElement;
    const field = element("textarea", { className: "unseen", value: text, readOnly: true });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused?.focus();
    return isCopied;
  }
}
