// One conversation, in which the model answers with text or with a picture.

import { Tab } from "./tab.js";
import { button, copyButton, element, fileView, replyView, splitThought, submitOnEnter } from "./views.js";

const NEAR_THE_END = 40; // pixels

export class ChatTab extends Tab {
  constructor(section) {
    super(section);
    this.log = this.find(".log");
    this.find(".clear").onclick = () => {
      this.say("");
      this.keepOnly(() => false);
      this.box.focus();
    };
    this.form.addEventListener("change", () => this.showSettings());
    this.showSettings();

    // The log follows a growing answer, unless the visitor has scrolled up.
    this.follows = true;
    this.log.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.log;
      const isNearTheEnd = scrollHeight - scrollTop - clientHeight < NEAR_THE_END;
      this.follows = isNearTheEnd || (this.follows && scrollTop >= this.revealedTop);
    };
    this.sizes = new ResizeObserver(() => this.follows && this.reveal());
  }

  get wanted() {
    return this.form.elements.wanted?.value ?? "answer";
  }

  showSettings() {
    for (const fieldset of this.form.querySelectorAll("fieldset")) fieldset.hidden = fieldset.name !== this.wanted;
  }

  reveal() {
    this.follows = true;
    this.log.scrollTop = this.log.scrollHeight;
    this.revealedTop = this.log.scrollTop;
  }

  submit() {
    const exchange = { text: this.box.value, files: this.files, wanted: this.wanted };
    if (!exchange.text.trim() && exchange.wanted === "draw") return this.say("Write what to draw.");
    if (!exchange.text.trim() && !exchange.files.length) return this.say("Write a message, or attach a picture.");
    this.exchanges.push(exchange);
    this.answer(exchange);
    this.box.value = ""; // now and never later, when it may hold the next message
    this.setFiles([]);
    this.box.focus();
  }

  // What came after the exchange goes. One that failed without a word is no part of what the model reads.
  answer(exchange) {
    this.running?.controller.abort();
    this.exchanges.length = this.exchanges.indexOf(exchange) + 1;
    const { system, think, [exchange.wanted]: fieldset } = this.form.elements;
    const earlier = this.exchanges.slice(0, -1).filter(({ reply }) => !reply.failed || reply.text);
    const turns = earlier.flatMap(({ text, files, reply }) => [
      { role: "user", text, files },
      { role: "assistant", text: reply.text || reply.pictures[0]?.thought, files: reply.pictures },
    ]);
    turns.unshift({ role: "system", text: system.value });
    turns.push({ role: "user", text: exchange.text, files: exchange.files });
    this.run(exchange, exchange.wanted, turns, { ...this.settings(fieldset), think: think?.checked });
  }

  undo(exchange) {
    this.box.value = [exchange.text, this.box.value].filter(Boolean).join("\n");
    this.setFiles([...exchange.files, ...this.files]);
    this.keepOnly((other) => other !== exchange);
    this.box.focus();
  }

  setDraft(exchange, draft) {
    exchange.draft = draft;
    this.changed();
    this.log.children[this.exchanges.indexOf(exchange)].querySelector("textarea")?.focus();
  }

  editor(exchange) {
    const box = Object.assign(element("textarea", ""), { value: exchange.draft, ariaLabel: "Edited message" });
    box.oninput = () => {
      exchange.draft = box.value;
      this.saveExchanges();
    };
    const send = () => {
      if (!box.value.trim() && !exchange.files.length) return this.say("Write a message, or press Cancel.");
      this.answer(Object.assign(exchange, { text: box.value, draft: undefined }));
    };
    submitOnEnter(box, send);
    const cancel = button("Cancel", () => this.setDraft(exchange, undefined), "");
    const warning = exchange !== this.exchanges.at(-1) && element("span", "note", "The later messages will go.");
    return [box, element("div", "row", button("Send again", send, "start"), cancel, warning)];
  }

  exchangeView(exchange) {
    const { text, files, draft, reply } = exchange;
    const [isEdited, isLast] = [draft !== undefined, exchange === this.exchanges.at(-1)];
    const words = isEdited ? this.editor(exchange) : [element("p", "text", text)];
    const question = element("div", "question", element("div", "files", ...files.map((it) => fileView(it))), ...words);
    const onQuestion = [
      !isEdited && button("Edit", () => this.setDraft(exchange, text)),
      isLast && button("Undo", () => this.undo(exchange)),
    ];
    const view = replyView(reply);
    const onReply = [
      reply.text && copyButton(() => splitThought(reply.text)[1] || reply.text),
      isLast && button("Retry", () => this.answer(exchange)),
    ];
    const isRunning = this.running?.exchange === exchange;
    if (isRunning) this.running.view = view;
    const [above, below] = [onQuestion, isRunning ? [] : onReply].map((all) => element("div", "row actions", ...all));
    return element("article", "", question, above, view, below);
  }

  showExchanges() {
    const views = this.exchanges.map((exchange) => this.exchangeView(exchange));
    const wasEditing = [...this.log.children].findIndex((view) => view.querySelector("textarea:focus"));
    this.log.replaceChildren(...views);
    views[wasEditing]?.querySelector("textarea")?.focus();
    this.sizes.disconnect();
    for (const view of [this.log, ...views]) this.sizes.observe(view);
  }
}
