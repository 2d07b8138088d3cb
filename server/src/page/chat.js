// The open conversation: sending, streaming, stopping, and keeping it.

import { call, chunks, Problem, useKey } from "./api.js";
import { find, findAs } from "./dom.js";
import { onFiles, showImages, shrink } from "./images.js";
import { closeList, messagesOf, showList } from "./list.js";
import { canSee, connect, isLoaded, onSettings, pickedModel, showContext, showSettings } from "./settings.js";
import * as store from "./store.js";
import { clearTurns, scrollToEnd, showTurns, submitOnEnter } from "./turns.js";

/** @import { Chunk } from "./api.js" */
/** @import { Message } from "./store.js" */

/** An answer that is being written is saved this often, in milliseconds. */
const SAVE_INTERVAL = 2000;

const input = findAs("#message", HTMLTextAreaElement);
const composer = findAs("#composer", HTMLFormElement);

let conversation = store.create();
/** Stops the answer that is being written. @type {?AbortController} */
let writing = null;
/** What the Retry button does. @type {?() => void} */
let retry = null;
let frame = 0;

/** @type {(id: string) => void} */
function open(id) {
  stop();
  conversation = store.load(id) ?? store.create();
  clearTurns();
  closeList();
  showConversation();
  scrollToEnd();
  input.focus();
  refresh();
}

function showConversation() {
  input.value = conversation.draft;
  showSettings(conversation.settings);
  showEntries();
  paint();
}

function showEntries() {
  history.replaceState(null, "", `#${conversation.id}`);
  showList(conversation, {
    open,
    rename: (title) => {
      conversation.title = title;
      save();
    },
    remove: () => {
      stop();
      store.remove(conversation);
      open("");
    },
  });
}

function paint() {
  cancelAnimationFrame(frame);
  frame = 0;
  find("#send").hidden = writing !== null;
  find("#stop").hidden = writing === null;
  showTurns(conversation.messages, writing !== null, { regenerate, edit });
  showContext(conversation);
  showImages(find("#attached"), conversation.attached ?? [], (index) => {
    conversation.attached?.splice(index, 1);
    save();
    paint();
  });
}

/** A conversation with nothing in it is not kept. */
function save() {
  const [{ id, revision, messages, draft, settings }, title] = [conversation, store.titleOf(conversation)];
  const listed = store.load(id);
  try {
    if (messages.length || draft || conversation.attached?.length || settings.system) store.save(conversation);
    else if (!store.isStale(conversation)) store.remove(conversation);
  } catch {
    showProblem(new Problem("This conversation is not saved, as the browser's storage is full. Delete older ones."));
  }
  const isNew = id !== conversation.id || !revision !== !conversation.revision;
  if (isNew || (listed && store.titleOf(listed) !== title)) showEntries();
}

/** @type {(problem?: unknown, again?: () => void) => void} */
function showProblem(problem, again) {
  const needsKey = problem instanceof Problem && problem.status === 401;
  retry = again ?? null;
  find("#trouble").hidden = !problem;
  find("#problem").textContent = problem ? advice(problem) : "";
  find("#retry").hidden = !again || needsKey;
  find("#login").hidden = !needsKey;
  if (needsKey) findAs("#key", HTMLInputElement).select();
}

/** @type {(problem: unknown) => string} */
function advice(problem) {
  if (!(problem instanceof Problem)) return "The server's answer could not be read.";
  const { n_prompt_tokens, n_ctx } = problem.refusal ?? {};
  if (!n_ctx) return problem.message;
  const sizes = `${n_prompt_tokens} tokens, and the context holds ${n_ctx}`;
  return conversation.messages.length > 1
    ? `This conversation has grown to ${sizes}. Start a new chat, or edit an earlier message.`
    : `This message comes to ${sizes}. Shorten it, or start the server with a larger -c.`;
}

/** @type {(stage?: string, share?: number) => void} */
function showWaiting(stage, share) {
  find("#waiting").hidden = !stage;
  find("#stage").textContent = stage ?? "";
  if (share === undefined) find("#progress").removeAttribute("value");
  else find("#progress").setAttribute("value", String(share));
}

async function refresh() {
  try {
    await connect(() => conversation.settings);
    if (!writing) showProblem();
    paint();
  } catch (problem) {
    showProblem(problem, refresh);
  }
}

/** Adds a chunk to an answer. @type {(reply: Message, chunk: Chunk) => void} */
function extend(reply, { choices: [{ delta, finish_reason }], timings }) {
  reply.content += delta.content ?? "";
  reply.thought += delta.reasoning_content ?? "";
  if (timings) {
    const { cache_n, prompt_n, predicted_n: tokens, predicted_per_second: rate } = timings;
    Object.assign(reply, { tokens, rate, used: cache_n + prompt_n + tokens });
  }
  if (finish_reason) reply.ending = finish_reason === "length" ? "Cut at the limit" : "";
}

/**
 * Answers the first `count` messages. Whatever follows them stays until the new answer has begun.
 * @type {(count: number) => Promise<void>}
 */
async function answer(count) {
  if (writing) return;
  const own = new AbortController();
  const { id, messages, settings } = conversation;
  const prompt = messagesOf({ ...conversation, messages: messages.slice(0, count) });
  const flags = { stream: true, return_progress: true, timings_per_token: true, reasoning_format: "deepseek" };
  const body = { model: pickedModel(), messages: prompt, ...settings.sampling, ...flags };
  /** It is saved as stopped, which is true if the page closes. @type {Message} */
  const reply = { role: "assistant", content: "", thought: "", ending: "Stopped" };
  const saving = setInterval(save, SAVE_INTERVAL);
  writing = own;
  showProblem();
  showWaiting(isLoaded() ? "Waiting for the model" : "Loading the model");
  paint();
  scrollToEnd();
  input.focus();
  try {
    for await (const chunk of chunks(await call("v1/chat/completions", body, { signal: own.signal, id }))) {
      if (own.signal.aborted) return;
      const { total = 0, processed = 0 } = chunk.prompt_progress ?? {};
      if (processed < total) showWaiting(`Reading the prompt: ${processed} of ${total} tokens`, processed / total);
      extend(reply, chunk);
      if (messages[count] !== reply && (reply.content || reply.thought || reply.ending !== "Stopped")) {
        messages.splice(count, Infinity, reply);
        showWaiting();
      }
      // A GPU generates faster than a page lays out.
      frame ||= requestAnimationFrame(paint);
    }
    finish();
    refresh();
  } catch (problem) {
    if (own.signal.aborted) return;
    reply.ending = "Interrupted";
    showProblem(problem, () => answer(count));
    finish();
  } finally {
    clearInterval(saving);
  }
}

function finish() {
  writing = null;
  showWaiting();
  save();
  paint();
}

function stop() {
  if (!writing) return;
  writing.abort();
  finish();
  input.focus();
}

function regenerate() {
  answer(conversation.messages.findLastIndex(({ role }) => role === "user") + 1);
}

/** An edit that would lose later turns goes on in a copy. @type {(index: number, content: string) => void} */
function edit(index, content) {
  if (conversation.messages.length > index + 2) store.branch(conversation, "edited");
  conversation.messages.splice(index, Infinity, { ...conversation.messages[index], content });
  save();
  regenerate();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const images = conversation.attached;
  if (writing || !(input.value.trim() || images?.length)) return;
  conversation.messages.push({ role: "user", content: input.value, images });
  conversation.attached = undefined;
  input.value = conversation.draft = "";
  regenerate();
  save();
  showEntries();
});
input.addEventListener("keydown", (event) => submitOnEnter(event, composer));
input.oninput = () => {
  conversation.draft = input.value;
  save();
};
onFiles(async (files) => {
  try {
    if (!canSee()) throw new Problem("This model cannot see images. One that can needs its projector, from --mmproj.");
    const images = await Promise.all(files.map(shrink));
    conversation.attached = [...(conversation.attached ?? []), ...images];
    showProblem();
    save();
    paint();
  } catch (problem) {
    showProblem(problem);
  }
});
// Stop takes the place of Send, and so gets the second half of a double click.
find("#stop").onclick = ({ detail }) => (detail < 2 ? stop() : input.focus());
find("#retry").onclick = () => retry?.();
find("#clear").onclick = () => open("");
find("#login").onsubmit = async (event) => {
  event.preventDefault();
  useKey(findAs("#key", HTMLInputElement).value);
  const again = retry;
  await refresh();
  if (!find("#login").hidden) return;
  clearTurns();
  paint();
  input.focus();
  again?.();
};
onSettings((settings) => {
  const isOther = settings.model !== conversation.settings.model;
  conversation.settings = settings;
  save();
  if (isOther) refresh();
});
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || document.querySelector("dialog[open]")) return;
  closeList();
  stop();
});
addEventListener("pagehide", stop);
// A tab that is writing keeps its own conversation, which becomes a copy when it is saved.
addEventListener("storage", () => {
  if (writing || !store.isStale(conversation)) return showEntries();
  conversation = store.load(conversation.id) ?? store.create();
  showConversation();
});
open(location.hash.slice(1));
