// Conversations in the browser's storage, each under a key of its own.

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string[]} [images] Data URLs, which come before the text.
 * @property {string} [thought]
 * @property {string} [ending] Why an answer is incomplete.
 * @property {number} [tokens] Those of an answer.
 * @property {number} [rate] Its tokens a second.
 * @property {number} [used] The context that the conversation took up to its end.
 */
/** @typedef {{model: string, system: string, sampling: Record<string, number>}} Settings */
/**
 * @typedef {object} Conversation
 * @property {number} version
 * @property {string} id
 * @property {string} revision Changes with every save, so that a tab can tell another's.
 * @property {number} changed
 * @property {string} title Empty until it is renamed.
 * @property {string} draft
 * @property {string[]} [attached] The images of the draft.
 * @property {Settings} settings
 * @property {Message[]} messages
 */

/** A conversation of another version is left as it is, and not shown. */
const VERSION = 1;
const PREFIX = "whipcrack.conversation.";

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** With the settings of the latest one. @type {() => Conversation} */
export function create() {
  const settings = all()[0]?.settings ?? { model: "", system: "", sampling: {} };
  return { version: VERSION, id: newId(), revision: "", changed: 0, title: "", draft: "", settings, messages: [] };
}

/** @type {(id: string) => Conversation | undefined} */
export function load(id) {
  try {
    const stored = JSON.parse(localStorage.getItem(PREFIX + id) ?? "");
    return stored.version === VERSION ? stored : undefined;
  } catch {
    return undefined;
  }
}

/** The latest first. @type {() => Conversation[]} */
export function all() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return ids.flatMap((key) => load(key.slice(PREFIX.length)) ?? []).sort((a, b) => b.changed - a.changed);
}

/** @type {(conversation: Conversation) => string} */
export const titleOf = ({ title, messages, draft }) =>
  title || (messages[0]?.content ?? draft).trim().slice(0, 80) || "New chat";

/** Whether another tab has saved or deleted it since. @type {(conversation: Conversation) => boolean} */
export const isStale = ({ id, revision }) => (load(id)?.revision ?? "") !== revision;

/** Makes it a new conversation beside the stored one. @type {(conversation: Conversation, note: string) => void} */
export function branch(conversation, note) {
  Object.assign(conversation, { id: newId(), revision: "", title: `${titleOf(conversation)} (${note})` });
}

/** It never overwrites what another tab has saved. It throws if the storage is full. @type {(conversation: Conversation) => void} */
export function save(conversation) {
  if (isStale(conversation)) branch(conversation, "other tab");
  const stamp = { revision: newId(), changed: Date.now() };
  localStorage.setItem(PREFIX + conversation.id, JSON.stringify({ ...conversation, ...stamp }));
  Object.assign(conversation, stamp);
}

/** @type {(conversation: Conversation) => void} */
export function remove(conversation) {
  localStorage.removeItem(PREFIX + conversation.id);
  conversation.revision = "";
}
