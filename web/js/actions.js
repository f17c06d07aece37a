// What a panel's buttons do. An action has a label, `run`, and `whyDisabled`, which gives a reason or nothing.
import { app } from "../../../scripts/app.js";

export function isLinked(node, inputName) {
  return node.inputs.some(({ name, link }) => name === inputName && link != null);
}

export function pinActions(node, inputName, offeredPin, onChange) {
  const widget = () => node.widgets.find(({ name }) => name === inputName);
  const whyLinked = () =>
    isLinked(node, inputName) && `${inputName} comes through a link. Change it where the link starts.`;

  function store(value) {
    app.canvas.emitBeforeChange(); // for Undo, and so that the workflow counts as changed
    widget().value = value;
    widget().callback?.(value);
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
    onChange();
  }

  function whyNoPin() {
    if (!offeredPin()) return "Run the workflow first. Pin stores the hash from that run.";
    return widget().value === offeredPin() && "This is pinned.";
  }

  function whyNoUnpin() {
    const isDownload = node.widgets.some(({ name, value }) => name === "model" && value === "custom");
    if (isDownload) return "A custom download needs its hash. For another file, type that file's hash.";
    return !widget().value && "Nothing is pinned.";
  }

  return [
    {
      label: "Pin",
      whyDisabled: () => whyLinked() || whyNoPin(),
      run: () => (offeredPin() ? store(offeredPin()) : onChange()),
    },
    { label: "Unpin", whyDisabled: () => whyLinked() || whyNoUnpin(), run: () => store("") },
  ];
}

export function copyAction(messages) {
  function run() {
    // navigator.clipboard is missing where ComfyUI is reached over plain HTTP on a network.
    const field = document.body.appendChild(document.createElement("textarea"));
    field.value = messages().map(({ text }) => text).join("\n\n");
    field.select();
    const severity = document.execCommand("copy") ? "success" : "error";
    field.remove();
    const summary = severity === "success" ? "The report is copied." : "Your browser refused. Select the text instead.";
    app.extensionManager.toast.add({ severity, summary, life: 3000 });
  }
  return { label: "Copy", whyDisabled: () => !messages().length && "Run the workflow first.", run };
}
