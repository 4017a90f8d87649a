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

// Chooses the first of `wanted` and the present choice that is among the names.
export function offer(select, names, wanted) {
  const chosen = [wanted, select.value].find((name) => names.includes(name));
  if (names.join("\n") !== [...select.options].map(({ value }) => value).join("\n")) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (chosen && chosen !== select.value) select.value = chosen;
}

// The fields of a form that are filled in.
export const filled = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, text]) => [name, text.trim()]).filter(([, text]) => text));

// Wraps an action so that its failure is put into words, in the element with this id.
export const reportingTo = (id, action) => async (event) => {
  $(id).hidden = true;
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    $(id).textContent = error.message;
    $(id).hidden = false;
    $(id).scrollIntoView({ block: "nearest" });
  }
};
