// Shows on QuickDiT's nodes what the last job said. The server sends all of that each time: see nodes/common/editor.py.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { copyAction, isLinked, pinActions } from "./actions.js";
import { growIntoFreeSpace } from "./free_space.js";
import { Panel } from "./panel.js";

const TOAST_MS = 15000;
const PIN_EDITED = { kind: "edited", text: "You have changed the pin since the last run, which said:" };
// The input that Pin fills, and the height that the panel gets where there is room.
const NODES = {
  QuickDiTLoader: { pinInput: "sha256", height: 160 },
  QuickDiTHubLoader: { pinInput: "sha256", height: 160 },
  QuickDiTPins: { pinInput: "pins", height: 160 },
  QuickDiTAttention: { height: 80 },
  QuickDiTDemo: { height: 110 },
  QuickDiTReport: { height: 320, isReport: true },
};

const lastJobs = new Map(); // by workflow id, since each tab has its own
const panels = new WeakMap(); // by node

// A node in a subgraph has an id such as "12:3".
function findNode(id) {
  return id.split(":").reduce((outer, part) => outer?.subgraph?.getNodeById(part), { subgraph: app.graph });
}

function* allNodes(graph) {
  for (const node of graph.nodes) {
    yield node;
    if (node.subgraph) yield* allNodes(node.subgraph);
  }
}

// Whether the node now has another value than the job had. Other plugins' text inputs may be changed on their way there.
function wasEdited(node, inputs) {
  const isSentAsItIs = ({ name, type }) => !isLinked(node, name) && (type === "combo" || panels.has(node));
  return node?.widgets?.some((x) => Object.hasOwn(inputs, x.name) && isSentAsItIs(x) && inputs[x.name] !== x.value);
}

function namesOtherFiles({ files }) {
  return Object.entries(files).some(([id, inputs]) => wasEdited(findNode(id), inputs));
}

// What the node said, and what the samplers and other nodes after it did.
function stateOf(node) {
  const entries = (lastJobs.get(app.graph.id) ?? []).filter(({ shownOn }) => shownOn && findNode(shownOn) === node);
  if (entries.some(namesOtherFiles)) return { messages: [] };
  const own = entries.filter(({ id, shownOn }) => id === shownOn);
  const ofOthers = entries
    .filter((entry) => !own.includes(entry))
    .flatMap(({ id, messages }) => messages.map((message) => ({ ...message, from: findNode(id)?.title })));
  const pins = new Set(own.map(({ pin }) => pin)); // one subgraph may be used twice, with two files
  const { pinInput } = NODES[node.comfyClass];
  const edits = own.some(({ inputs }) => wasEdited(node, { [pinInput]: inputs[pinInput] })) ? [PIN_EDITED] : [];
  const messages = [...edits, ...own.flatMap(({ messages }) => messages), ...ofOthers];
  return { messages, pin: pins.size === 1 && own[0].pin };
}

function actionsOf(node) {
  const { pinInput, isReport } = NODES[node.comfyClass];
  if (pinInput) return pinActions(node, pinInput, () => stateOf(node).pin, refresh);
  return isReport ? [copyAction(() => stateOf(node).messages)] : [];
}

function refresh() {
  for (const node of allNodes(app.graph)) panels.get(node)?.show(stateOf(node).messages);
}

// A panel may be off the screen, or inside a subgraph.
const toasted = { job: null, now: new Set(), before: new Set() };
function toastNewWarnings(job, entries) {
  if (job !== toasted.job) Object.assign(toasted, { job, now: new Set(), before: toasted.now });
  for (const { text } of entries.flatMap(({ messages }) => messages).filter(({ kind }) => kind === "warning")) {
    if (!toasted.now.has(text) && !toasted.before.has(text)) {
      app.extensionManager.toast.add({ severity: "warn", summary: "QuickDiT", detail: text, life: TOAST_MS });
    }
    toasted.now.add(text);
  }
}

// Until it hears of this, the server sends ComfyUI's own two-line texts instead.
let isListening = false;
async function listen() {
  if (isListening || !api.clientId) return;
  const query = new URLSearchParams({ clientId: api.clientId });
  isListening = (await api.fetchApi(`/quickdit/listen?${query}`, { method: "POST" })).ok;
}

app.registerExtension({
  name: "QuickDiT",

  async setup() {
    api.addEventListener("quickdit.messages", ({ detail: { job, workflow, nodes } }) => {
      lastJobs.set(workflow, nodes);
      toastNewWarnings(job, nodes);
      refresh();
    });
    api.addEventListener("graphChanged", refresh);
    api.addEventListener("reconnecting", () => (isListening = false));
    api.addEventListener("status", ({ detail }) => detail && listen());
    await listen();
  },

  nodeCreated(node) {
    if (!Object.hasOwn(NODES, node.comfyClass)) return;
    const { height, isReport } = NODES[node.comfyClass];
    const panel = new Panel(actionsOf(node), isReport);
    panels.set(node, panel);
    // No height of its own: the editor would grow a saved node over its neighbour.
    const options = { serialize: false, hideOnZoom: false, margin: 6, getMinHeight: () => 0 };
    node.addDOMWidget("quickdit_messages", "quickdit_messages", panel.element, options).serialize = false;
    const [width, least] = node.computeSize();
    node.setSize([Math.max(width, node.size[0], 380), Math.max(least + height, node.size[1])]);
  },

  afterConfigureGraph() {
    for (const node of allNodes(app.graph)) {
      if (panels.has(node)) growIntoFreeSpace(node, NODES[node.comfyClass].height);
    }
    refresh();
  },

  // For a node that is too small for its panel.
  getNodeMenuItems(node) {
    const enabled = panels.get(node)?.actions.filter((action) => !action.whyDisabled()) ?? [];
    return enabled.map(({ label, run }) => ({ content: `QuickDiT: ${label}`, callback: run }));
  },
});
