// The editor shrinks a template until all of it fits, which makes its note too small to read. Ours keep their own view.
import { app } from "../../../scripts/app.js";

const FRAMES = 3; // a newer editor fits the view a frame after loading
const opened = new Set(); // Undo and a change of tabs load a workflow again, and must not move the view
let view;

app.registerExtension({
  name: "QuickDiT.TemplateView",

  beforeConfigureGraph({ extra }) {
    view = extra?.quickdit_template && extra.ds && { scale: extra.ds.scale, offset: [...extra.ds.offset] };
  },

  afterConfigureGraph() {
    const [{ id }, wanted] = [app.graph, view];
    if (!wanted || opened.has(id)) return;
    opened.add(id);
    (async () => {
      for (let frame = 0; frame < FRAMES; frame++) await new Promise(requestAnimationFrame);
      if (app.graph.id !== id) return;
      Object.assign(app.canvas.ds, wanted);
      app.canvas.setDirty(true, true);
    })();
  },
});
