SwaggerUIBundle({
  url: new URL("openapi.json", location.href).href,
  dom_id: "#reference",
  tryItOutEnabled: true,
  validatorUrl: null,
});
