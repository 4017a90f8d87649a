// Putting text on the page. Whatever comes from the server or a file name is set as text, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// An unchanged list is left alone, so that a poll does not undo the user's selection of its text.
export function showList(id, texts) {
  if ($(id).textContent === texts.join("")) return;
  $(id).replaceChildren(...texts.map((text) => element("li", text)));
}

// The stage shows one of these at a time, or with no id, nothing.
export function putOnStage(id) {
  for (const each of ["hint", "picture", "live", "player"]) $(each).hidden = each !== id;
}

// Gives an image or a video a file to show, and frees the one that it had.
export function setFile(media, blob) {
  URL.revokeObjectURL(media.src);
  media.src = URL.createObjectURL(blob);
}

// Chooses the first of `wanted` and the present choice that is among the names.
export function offer(select, names, wanted) {
  const chosen = [wanted, select.value].find((name) => names.includes(name));
  if (names.join("\n") !== [...select.options].map(({ value }) => value).join("\n")) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (chosen && chosen !== select.value) select.value = chosen;
}

// The fields of a form that are filled in: texts, and files.
export function filled(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, value instanceof File ? value.name && value : value.trim()]);
  return Object.fromEntries(fields.filter(([, value]) => value));
}

export const without = (object, names) => Object.fromEntries(Object.entries(object).filter(([name]) => !names.includes(name)));

// Wraps an action so that its failure is put into words, in the element with this id.
export const reportingTo = (id, action) => async (event) => {
  $(id).hidden = true;
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    $(id).textContent = error.message;
    $(id).hidden = false;
  }
};
