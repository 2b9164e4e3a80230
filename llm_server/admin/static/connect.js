// The set-up snippets of connect.html.
import { show } from "./dom.js";
import { copyButton, options } from "./parts.js";

const picker = document.querySelector("#example-model");

// Only the browser knows the address under which a proxy serves the gateway.
export function completeSnippets() {
  for (const place of document.querySelectorAll(".origin")) place.textContent = new URL(".", location).href.slice(0, -1);
  for (const snippet of document.querySelectorAll(".snippet")) snippet.append(copyButton(snippet.firstChild));
  picker.onchange = usePickedModel;
}

export function offerModels(models) {
  const kept = models.includes(picker.value) ? picker.value : models[0];
  show(picker, options(models));
  picker.value = kept;
  picker.closest("label").hidden = models.length < 2;
  usePickedModel();
}

function usePickedModel() {
  for (const place of document.querySelectorAll(".example")) show(place, picker.value || "MODEL");
}
