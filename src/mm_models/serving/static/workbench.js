// The tabs Draw, Edit and Point: a form, and beside it the results, the newest first. Each stands alone.

import { Tab } from "./tab.js";
import { button, element, replyView } from "./views.js";

const MISSING = { draw: "Write what to draw.", edit: "Write what to change.", point: "Write what to point to." };

export class WorkbenchTab extends Tab {
  submit() {
    const exchange = { text: this.box.value.trim(), files: this.files };
    if (this.chooser && !this.files.length) return this.say("Add a picture first.");
    if (!exchange.text) return this.say(MISSING[this.name]);
    // The form still holds what a failed attempt asked for.
    this.exchanges = [exchange, ...this.exchanges.filter(({ reply }) => reply.pictures.length)];
    const turn = { role: "user", ...exchange };
    if (this.name === "point") this.run(exchange, "point", [{ ...turn, text: `Point to ${turn.text}` }], {});
    else this.run(exchange, "draw", [turn], this.settings(this.form.elements.settings));
  }

  reveal() {
    this.running.view.parentElement.scrollIntoView({ block: "nearest" });
  }

  showExchanges() {
    const views = this.exchanges.map((exchange) => {
      const view = replyView(exchange.reply);
      if (this.running?.exchange === exchange) this.running.view = view;
      const remove = button("Remove", () => this.keepOnly((other) => other !== exchange));
      return element("article", "", element("h2", "text", exchange.text), view, element("div", "row actions", remove));
    });
    this.find(".results").replaceChildren(...views);
  }
}
