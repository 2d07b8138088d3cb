// The messages of the open conversation.

import { actionOf, copy, find, findAs, instantiate, setText } from "./dom.js";
import { showImages } from "./images.js";
import { showMarkdown } from "./markdown.js";

/** @import { Message } from "./store.js" */
/** @typedef {{regenerate: () => void, edit: (index: number, text: string) => void}} Handlers */

const turns = find("#turns");
/** Whether the view stays at the end as the text grows. */
let follows = true;

turns.onscroll = () => {
  follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
};
new MutationObserver(() => follows && scrollToEnd()).observe(turns, {
  childList: true,
  characterData: true,
  subtree: true,
});

export function scrollToEnd() {
  follows = true;
  turns.scrollTop = turns.scrollHeight;
}

export const clearTurns = () => turns.replaceChildren();

/** @type {(messages: Message[], isWriting: boolean, handlers: Handlers) => void} */
export function showTurns(messages, isWriting, handlers) {
  messages.forEach((message, index) => {
    const old = turns.children[index];
    const article = old instanceof HTMLElement && old.className === message.role ? old : instantiate(message.role);
    if (!old) turns.append(article);
    else if (old !== article) old.replaceWith(article);

    const isLast = index === messages.length - 1;
    find("[data-action=regenerate]", article).hidden = isWriting || !isLast;
    if (message.role === "user") showQuestion(article, message, isWriting, (text) => handlers.edit(index, text));
    else showAnswer(article, message, isWriting && isLast);
    article.onclick = (event) => {
      const action = actionOf(event);
      if (action === "regenerate") handlers.regenerate();
      if (action === "edit" || action === "cancel") setEditing(article, action === "edit");
      if (action === "copy") copy(find("[data-action=copy]", article), message.content, find(".answer", article));
    };
  });
  while (turns.children.length > messages.length) turns.lastElementChild?.remove();
}

/** @type {(article: HTMLElement, message: Message, isWriting: boolean, send: (text: string) => void) => void} */
function showQuestion(article, { content, images = [] }, isWriting, send) {
  const [form, box] = [findAs("form", HTMLFormElement, article), findAs("textarea", HTMLTextAreaElement, article)];
  showImages(find(".images", article), images);
  setText(find(".text", article), content);
  find("[data-action=edit]", article).hidden = isWriting;
  box.onkeydown = (event) => {
    if (event.key === "Escape") setEditing(article, false);
    submitOnEnter(event, form);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (isWriting || !box.value.trim()) return;
    setEditing(article, false);
    send(box.value);
  };
}

/** @type {(article: HTMLElement, isEditing: boolean) => void} */
function setEditing(article, isEditing) {
  const [text, box] = [find(".text", article), findAs("textarea", HTMLTextAreaElement, article)];
  text.hidden = find(".actions", article).hidden = isEditing;
  find("form", article).hidden = !isEditing;
  if (isEditing) box.value = text.textContent;
  (isEditing ? box : find("#message")).focus();
}

/** @type {(article: HTMLElement, message: Message, isWriting: boolean) => void} */
function showAnswer(article, { content, thought = "", ending = "", tokens = 0, rate = 0 }, isWriting) {
  find("details", article).hidden = !thought;
  setText(find("summary", article), isWriting && !content ? "Thinking…" : "Thinking");
  setText(find(".thought", article), thought);
  showMarkdown(find(".answer", article), content);
  setText(find(".ending", article), isWriting ? "" : ending);
  setText(find(".speed", article), tokens > 1 ? `${tokens} tokens · ${rate.toFixed(1)} tok/s` : "");
  find("[data-action=copy]", article).hidden = isWriting || !content;
}

/** @type {(event: KeyboardEvent, form: HTMLFormElement) => void} */
export function submitOnEnter(event, form) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
}
