// The API reference: Swagger UI, with examples that name a model of this server.

const LONGEST_SHOWN = 1e6; // A longer reply is offered as a file, since laying it out freezes the tab.
const isFile = (type) => type === "application/octet-stream";
const isForm = (type) => type === "multipart/form-data";
const spec = await (await fetch("openapi.json")).json();
spec.servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];

// The parameters that take a model's name, each with its path and method.
const naming = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).flatMap(([method, { parameters = [] }]) =>
    parameters.filter(({ name }) => ["name", "model"].includes(name)).map((parameter) => [path, method, parameter]),
  ),
);

async function readyModel(key) {
  const reply = await fetch("models", { headers: key ? { "X-API-Key": key } : {} });
  const { models = [], default: usual } = await reply.json();
  const ready = models.filter(({ state }) => state === "ready").map(({ name }) => name);
  return ready.includes(usual) ? usual : ready[0];
}

// A server with an API key names its models only once the key is given.
async function nameModel(key, system) {
  const name = await readyModel(key).catch(() => {});
  if (!name) return;
  for (const [path, method, parameter] of naming) {
    if (!system) {
      parameter.schema.example = name;
      continue;
    }
    // A new spec would reset every form, so only the fields that the user left alone are changed.
    const { specSelectors: selectors, specActions: actions } = system, route = [path, method];
    const listed = selectors.specJsonWithResolvedSubtrees().getIn(["paths", ...route, "parameters"]);
    const field = listed.find((each) => each.get("name") === parameter.name);
    const typed = selectors.parameterWithMetaByIdentity(route, field).get("value");
    if (typed && typed !== parameter.schema.example) continue;
    actions.changeParam(route, parameter.name, parameter.in, name);
    actions.changeParamByIdentity(route, field, name);
  }
}

const mends = (system) => ({
  statePlugins: {
    auth: {
      wrapActions: {
        authorize: (original) => (schemes) => {
          nameModel(Object.values(schemes)[0]?.value, system);
          return original(schemes);
        },
      },
    },
    oas3: {
      wrapActions: {
        // Swagger UI would carry a form's state over into the JSON editor.
        setRequestContentType: (original) => (change) => {
          system.oas3Actions.clearRequestBodyValue(change);
          system.oas3Actions.setRequestBodyValue({ ...change, value: undefined });
          return original(change);
        },
      },
      wrapSelectors: {
        // Reset would put the word "string" in a file's place.
        selectDefaultRequestBodyValue: (original) => (_, ...pathMethod) => {
          const type = system.oas3Selectors.requestContentType(...pathMethod);
          return isForm(type) ? '{"image": ""}' : isFile(type) ? undefined : original(...pathMethod);
        },
      },
    },
  },
});

// Reset would leave a file's name on show, though the file is no longer sent.
document.addEventListener("click", ({ target }) => {
  const operation = target.closest(".reset")?.closest(".opblock");
  for (const input of operation?.querySelectorAll("input[type=file]") ?? []) input.value = "";
}, true);

// Swagger UI refuses to send a form with no file, but says nothing and keeps the earlier reply.
document.addEventListener("click", ({ target }) => {
  const operation = target.closest(".execute")?.closest(".opblock");
  const input = operation?.querySelector("input[type=file]");
  operation?.querySelector(".no-image")?.remove();
  if (!input || input.files.length) return;
  const note = { className: "no-image errors-wrapper", role: "alert", textContent: "image is required: choose a file." };
  target.closest(".execute").parentNode.after(Object.assign(document.createElement("p"), note));
  const path = operation.querySelector(".opblock-summary-path").dataset.path;
  ui.specActions.clearResponse(path, "post");
}, true);

// Options show their defaults, but sending those would contradict the options in a JSON body.
function withoutDefaults(request) {
  const url = new URL(request.url, location.href);
  for (const { name, schema } of spec.paths["/segment"].post.parameters) {
    if (url.searchParams.get(name) === String(schema.default)) url.searchParams.delete(name);
  }
  return Object.assign(request, { url: url.href });
}

function asFileIfLong(reply) {
  if (typeof reply.text !== "string" || reply.text.length <= LONGEST_SHOWN) return reply;
  reply.headers["content-disposition"] ??= 'attachment; filename="result.json"';
  return Object.assign(reply, { body: undefined, obj: undefined });
}

await nameModel();
window.ui = SwaggerUIBundle({
  spec,
  dom_id: "#reference",
  plugins: [mends],
  requestInterceptor: withoutDefaults,
  responseInterceptor: asFileIfLong,
  syntaxHighlight: false,
  tryItOutEnabled: true,
  validatorUrl: null,
});
