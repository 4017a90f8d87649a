// The API reference: Swagger UI, with examples that name a model of this server.

const LONGEST_SHOWN = 1e6;
const isFile = (type) => type === "application/octet-stream";
const isForm = (type) => type === "multipart/form-data";
const spec = await (await fetch("openapi.json")).json();
let exampleModel;
spec.servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];

// The parameters that take a model's name, each with its path and method.
const naming = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).flatMap(([method, { parameters = [] }]) =>
    parameters.filter(({ name }) => ["name", "model"].includes(name)).map((parameter) => [path, method, parameter]),
  ),
);

// A semantic model answers every protocol's example, and a prompted one answers none.
async function readyModel(key) {
  const reply = await fetch("models", { headers: key ? { "X-API-Key": key } : {} });
  const { models = [], default: usual } = await reply.json();
  const ready = models.filter(({ state }) => state === "ready");
  const usualFirst = [...ready.filter(({ name }) => name === usual), ...ready];
  const unprompted = usualFirst.filter(({ task, ambiguity }) => task !== "prompted" && !ambiguity);
  const plain = unprompted.find(({ task, scores }) => task === "semantic" && scores !== "multilabel");
  return plain ?? unprompted[0] ?? usualFirst[0];
}

// Label Studio's examples have a label in their XML, which must be one of the model's classes.
function labelExamples({ classes }) {
  const label = classes.at(-1).name.replace(/[&<>"]/g, (sign) => `&#${sign.charCodeAt()};`);
  for (const { post } of Object.values(spec.paths)) {
    const example = post?.requestBody?.content["application/json"]?.example ?? {};
    for (const key of ["schema", "label_config"].filter((each) => each in example)) {
      example[key] = example[key].replace(/(<Label value=")[^"]*/, (_, start) => start + label);
    }
  }
}

// A server with an API key names its models only once the key is given.
async function nameModel(key, system) {
  const model = await readyModel(key).catch(() => {});
  if (!model) return;
  const { name } = model;
  exampleModel = name;
  if (!system) labelExamples(model);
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
          return isForm(type) ? '{"image": "", "background_image": ""}' : isFile(type) ? undefined : original(...pathMethod);
        },
      },
    },
  },
});

// Runs an action before Swagger UI's own, when such a button of an operation is clicked.
function onButton(selector, action) {
  document.addEventListener("click", ({ target }) => {
    const operation = target.closest(selector)?.closest(".opblock");
    if (!operation) return;
    const { path } = operation.querySelector(".opblock-summary-path").dataset;
    const method = operation.querySelector(".opblock-summary-method").textContent.toLowerCase();
    action(operation, [path, method]);
  }, true);
}

// Swagger UI keeps the last reply, even where it refuses to send the next request.
onButton(".execute, .reset", (operation, route) => {
  ui.specActions.clearResponse(...route);
  ui.specActions.clearRequest(...route);
  operation.querySelector(".not-sent")?.remove();
});

// It also refuses a form with no file, and says nothing.
onButton(".execute", (operation) => {
  const input = operation.querySelector("input[type=file]");
  if (!input || input.files.length) return;
  const note = { className: "not-sent errors-wrapper", role: "alert", textContent: "image is required: choose a file." };
  operation.querySelector(".execute").parentNode.after(Object.assign(document.createElement("p"), note));
});

// Its Reset leaves the options as they were typed, and the files' names on show.
onButton(".reset", (operation, route) => {
  for (const input of operation.querySelectorAll("input[type=file]")) input.value = "";
  for (const field of ui.specSelectors.specJsonWithResolvedSubtrees().getIn(["paths", ...route, "parameters"]) ?? []) {
    const name = field.get("name"), isModel = ["name", "model"].includes(name);
    const start = (isModel ? exampleModel : undefined) ?? field.getIn(["schema", "example"]) ?? field.getIn(["schema", "default"]);
    const typed = ui.specSelectors.parameterWithMetaByIdentity(route, field).get("value");
    // Each change draws the whole operation again, so fields that were left alone are skipped.
    if (String(typed ?? "") !== String(start ?? "")) ui.specActions.changeParamByIdentity(route, field, start?.toString() ?? null);
  }
  ui.specActions.clearValidateParams(route);
});

function namesModel(body) {
  try {
    return "model" in JSON.parse(body);
  } catch {
    return false;
  }
}

// The page fills in defaults and a model, but sending those would contradict the options in a JSON body.
function withoutDefaults(request) {
  const url = new URL(request.url, location.href);
  for (const { name, schema } of spec.paths["/segment"].post.parameters) {
    if (url.searchParams.get(name) === String(schema.default)) url.searchParams.delete(name);
  }
  if (url.searchParams.get("model") === exampleModel && namesModel(request.body)) url.searchParams.delete("model");
  return Object.assign(request, { url: url.href });
}

// Swagger UI cannot show a video, and a very long text freezes it, so these are offered as files.
function asFileIfUnshowable(reply) {
  const ending = reply.headers["content-type"]?.match(/^video\/(\S+)/)?.[1].replace("x-matroska", "mkv");
  if (ending) reply.headers["content-disposition"] ??= `attachment; filename="result.${ending}"`;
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
  responseInterceptor: asFileIfUnshowable,
  syntaxHighlight: false,
  tryItOutEnabled: true,
  validatorUrl: null,
});
