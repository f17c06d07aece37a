// A node's messages and buttons. A message may quote a stranger's file, so it only ever becomes a text node.
const STYLE = new URL("panel.css", import.meta.url);
const ORDER = ["edited", "error", "warning", "fact"];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href: STYLE }));

export class Panel {
  #buttons;
  #isReport;
  #list;
  #shown;

  constructor(actions, isReport) {
    this.actions = [...actions, { label: "Show all", whyDisabled: () => false, run: () => this.#showAll() }];
    this.#isReport = isReport;
    this.#buttons = this.actions.map(({ label, run }) => Object.assign(element("button", "", label), { onclick: run }));
    this.#list = element("div", `quickdit-messages${isReport ? " quickdit-report" : ""}`);
    this.#list.tabIndex = 0;
    this.#list.dataset.captureWheel = "true"; // or Nodes 2.0 zooms the canvas instead of scrolling
    const content = element("div", "quickdit-content", element("div", "quickdit-buttons", ...this.#buttons), this.#list);
    this.element = element("div", "quickdit-panel", content);
    this.show([]);
  }

  show(messages) {
    this.actions.forEach((action, index) => {
      const reason = action.whyDisabled();
      Object.assign(this.#buttons[index], { disabled: Boolean(reason), title: reason || "" });
    });
    if (this.#shown === (this.#shown = JSON.stringify(messages))) return; // keeps a selection and the scrolling
    const rank = ({ kind }) => (this.#isReport && kind !== "error" ? ORDER.length : ORDER.indexOf(kind));
    const lines = messages
      .toSorted((a, b) => rank(a) - rank(b))
      .map(({ text, kind, from }) => element("p", `quickdit-${kind}`, ...(from ? [element("b", "", `${from}: `)] : []), text));
    this.#list.replaceChildren(...lines);
  }

  #showAll() {
    const close = element("button", "", "Close");
    const dialog = element("dialog", "quickdit-dialog", this.#list.cloneNode(true), element("div", "quickdit-buttons", close));
    close.onclick = () => dialog.close();
    dialog.onclose = () => dialog.remove();
    document.body.appendChild(dialog).showModal();
  }
}
