// Images that are pasted or dropped on the page.

import { Problem } from "./api.js";

/** Longer sides are scaled down to this, as the browser's storage holds only a few megabytes. */
const LONGEST_SIDE = 1536;

/** An upright JPEG on white, as a data URL. @type {(file: File) => Promise<string>} */
export async function shrink(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Problem(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  if (!context) throw new Problem("This browser cannot scale images.");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

/** @type {(take: (files: File[]) => void) => void} */
export function onFiles(take) {
  /** @type {(event: Event, data: ?DataTransfer) => void} */
  const handle = (event, data) => {
    if (!data?.files.length) return;
    event.preventDefault();
    take([...data.files]);
  };
  // A spreadsheet's cells come as text, and as a picture of it.
  document.onpaste = (event) => event.clipboardData?.getData("text/plain") || handle(event, event.clipboardData);
  document.ondrop = (event) => handle(event, event.dataTransfer);
  document.ondragover = (event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  };
}

/** With `remove`, each is a button. @type {(box: HTMLElement, images: string[], remove?: (index: number) => void) => void} */
export function showImages(box, images, remove) {
  const shown = [...box.querySelectorAll("img")];
  box.hidden = !images.length;
  if (shown.length === images.length && shown.every(({ src }, index) => src === images[index])) return;
  const items = images.map((src, index) => {
    const image = Object.assign(new Image(), { src, alt: `Image ${index + 1}` });
    if (!remove) return image;
    const button = Object.assign(document.createElement("button"), { type: "button", title: "Remove" });
    button.onclick = () => remove(index);
    button.append(image);
    return button;
  });
  box.replaceChildren(...items);
}
