// The list of conversations.

import { actionOf, find, instantiate } from "./dom.js";
import { all, titleOf } from "./store.js";

/** @import { Conversation } from "./store.js" */
/** @typedef {{open: (id: string) => void, rename: (title: string) => void, remove: () => void}} Handlers */

const menu = find("#menu");
menu.onclick = () => menu.setAttribute("aria-expanded", String(menu.ariaExpanded !== "true"));

/** On a narrow screen the list covers the conversation. */
export const closeList = () => menu.setAttribute("aria-expanded", "false");

/** Only the open conversation can be renamed, exported or deleted. @type {(open: Conversation, handlers: Handlers) => void} */
export function showList(open, handlers) {
  const entries = all().map((conversation) => {
    const [entry, title] = [instantiate("entry"), titleOf(conversation)];
    find(".title", entry).textContent = title;
    entry.ariaCurrent = String(conversation.id === open.id);
    entry.onclick = (event) => {
      const action = actionOf(event);
      if (action === "open") handlers.open(conversation.id);
      if (action === "export") download(open);
      if (action === "delete" && confirm(`Delete “${title}”?`)) handlers.remove();
      if (action === "rename") handlers.rename(prompt("Name", title)?.trim() ?? open.title);
    };
    return entry;
  });
  find("#conversations").replaceChildren(...entries);
}

/** The messages as a chat completion takes them. @type {(conversation: Conversation) => object[]} */
export function messagesOf({ settings: { system }, messages }) {
  const turns = messages.map(({ role, content: text, images = [] }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
  return system.trim() ? [{ role: "system", content: system }, ...turns] : turns;
}

/** @type {(conversation: Conversation) => void} */
function download(conversation) {
  const { model, system, sampling } = conversation.settings;
  const title = titleOf(conversation);
  const json = JSON.stringify({ title, model, system, sampling, messages: conversation.messages }, null, 2);
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${title}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
