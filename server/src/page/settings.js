// The model picker, the dialog of settings, and how full the context is.

import { call } from "./api.js";
import { find, findAs } from "./dom.js";

/** @import { Conversation, Settings } from "./store.js" */
/** @typedef {{id: string, status: {value: string}}} Listed */

const picker = findAs("#model", HTMLSelectElement);
const dialog = findAs("#settings", HTMLDialogElement);
const system = findAs("textarea", HTMLTextAreaElement, dialog);
const numbers = [...dialog.querySelectorAll("input")];

/** @type {Listed[]} */
let models = [];
/** The picked model's context, once it has been loaded. */
let context = 0;
let hasVision = false;

find("#open-settings").onclick = () => dialog.showModal();

export const pickedModel = () => picker.value;

export const canSee = () => hasVision;

export const isLoaded = () => models.some(({ id, status }) => id === picker.value && status.value === "loaded");

/** @type {(change: (settings: Settings) => void) => void} */
export function onSettings(change) {
  picker.onchange = dialog.onchange = () => {
    const given = numbers.filter((input) => input.value && input.validity.valid);
    const sampling = Object.fromEntries(given.map(({ name, valueAsNumber }) => [name, valueAsNumber]));
    change({ model: picker.value, system: system.value, sampling });
  };
}

/** @type {(settings: Settings) => void} */
export function showSettings({ model, system: prompt, sampling }) {
  const loaded = models.find(({ status }) => status.value === "loaded");
  picker.value = (models.find(({ id }) => id === model) ?? loaded ?? models[0])?.id ?? "";
  if (dialog.open) return;
  system.value = prompt;
  for (const input of numbers) input.value = String(sampling[input.name] ?? "");
}

/** Asks the server for its models, and for the defaults of the picked one. @type {(settings: () => Settings) => Promise<void>} */
export async function connect(settings) {
  models = (await (await call("v1/models")).json()).data;
  picker.replaceChildren(...models.map(({ id }) => new Option(id)));
  showSettings(settings());
  if (!models.length) return;
  const props = await (await call(`props?model=${encodeURIComponent(picker.value)}`)).json();
  const { n_ctx, params } = props.default_generation_settings;
  context = n_ctx ?? 0;
  hasVision = props.modalities.vision;
  find("#device").textContent = props.device ? `The model runs on ${props.device}.` : "";
  for (const input of numbers) {
    const value = params[input.name];
    input.placeholder = value >= 0 && input.name !== "seed" ? String(Number(value.toPrecision(4))) : "";
  }
}

/** @type {(conversation: Conversation) => void} */
export function showContext({ messages }) {
  const used = Math.min(messages.findLast((message) => message.used)?.used ?? 0, context);
  find("#context").hidden = !used;
  findAs("#fullness", HTMLMeterElement).value = used && used / context;
  find("#used").textContent = `${used.toLocaleString()} of ${context.toLocaleString()} tokens in the context`;
}
