// What every tab has: a form, the files that wait in it, its exchanges so far, and at most one request under way.
// An exchange is { text, files, reply }, and a reply is { text, pictures, note, failed }.

import { asMessages, checkSize, isVideo, keepPicture, post, readOnServer, served } from "./server.js";
import { deleteUnusedFiles, keepFile, load, save, whenAnotherWindowSaves } from "./storage.js";
import { fileView, submitOnEnter } from "./views.js";

const BUSY = "Wait for the model to finish, or press Stop.";
const WAITING = { answer: "Reading", point: "Looking", draw: "Preparing" };

export class Tab {
  running = null; // { exchange, controller, progress, view }

  constructor(section) {
    this.section = section;
    this.name = section.id;
    this.form = section.querySelector("form");
    this.box = this.form.elements.text;
    this.chooser = this.find("[type=file]");
    this.exchanges = load(this.name, []);
    this.files = load(`${this.name} files`, []);
    this.restoreFields();

    this.form.oninput = () => this.saveForm();
    this.form.onsubmit = (event) => {
      event.preventDefault();
      this.say(this.running ? BUSY : "");
      if (!this.running) this.submit();
    };
    submitOnEnter(this.box, () => this.form.requestSubmit());
    this.find(".stop").onclick = ({ detail }) => {
      if (detail < 2) this.stop(); // it takes the place of Send, so a double click would reach it
    };
    if (this.chooser) {
      this.find(".choose").onclick = () => this.chooser.click();
      this.chooser.onchange = () => {
        this.attach([...this.chooser.files]);
        this.chooser.value = "";
      };
    }
    whenAnotherWindowSaves(this.name, () => {
      if (this.running) return;
      this.exchanges = load(this.name, []);
      this.show();
    });
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  say(message) {
    this.find(".alert").textContent = message;
  }

  fields(parent = this.form) {
    return [...parent.elements].filter((field) => field.name && "value" in field);
  }

  restoreFields() {
    const values = load(`${this.name} fields`, {});
    for (const field of this.fields().filter(({ name }) => name in values)) {
      if (field.type === "checkbox") field.checked = true;
      else field.value = values[field.name];
    }
  }

  saveForm() {
    save(`${this.name} fields`, Object.fromEntries(new FormData(this.form)));
    save(`${this.name} files`, this.files);
  }

  // Those that are filled in. The server reads the numbers.
  settings(fieldset) {
    const values = this.fields(fieldset).map(({ name, type, checked, value }) => {
      if (name === "size") return [name, value.trim().replace(/[×*]/, "x").replace(/^\d+$/, "$&x$&")];
      return [name, type === "checkbox" ? checked : value.trim()];
    });
    return Object.fromEntries(values.filter(([, value]) => value));
  }

  attach(chosen) {
    if (!this.chooser) return this.say("This tab takes no files.");
    if (chosen.length > 1 && !this.chooser.multiple) return this.say("This tab takes one picture at a time.");
    this.say("");
    for (const blob of chosen) {
      this.attachOne(blob).catch((error) => this.find(".alert").append(`${error.message}\n`));
    }
  }

  async attachOne(blob) {
    if (isVideo(blob) && !(this.chooser.multiple && served.abilities.includes("video"))) {
      throw new Error(`${blob.name} is a video, but this ${this.chooser.multiple ? "model" : "tab"} takes none.`);
    }
    checkSize(blob);
    const file = { id: keepFile(blob), name: blob.name, size: blob.size, isVideo: isVideo(blob) };
    const replaced = this.chooser.multiple ? [] : this.files;
    this.setFiles(this.chooser.multiple ? [...this.files, file] : [file]);
    try {
      Object.assign(file, await readOnServer(file));
      if (file.pages > 1 && !this.chooser.multiple) {
        throw new Error(`${file.name} has ${file.pages} pages, but this tab takes one picture.`);
      }
    } catch (error) {
      if (error.mayPass) return; // it stays, without a preview
      if (this.files.includes(file)) this.files = [...replaced, ...this.files.filter((other) => other !== file)];
      throw error;
    } finally {
      this.setFiles(this.files);
      if (this.exchanges.some(({ files }) => files.includes(file))) this.changed(); // it was sent meanwhile
    }
  }

  setFiles(files) {
    this.files = files;
    this.saveForm();
    const without = (file) => () => this.setFiles(this.files.filter((other) => other !== file));
    this.find("form .files")?.replaceChildren(...files.map((file) => fileView(file, without(file))));
  }

  saveExchanges() {
    save(this.name, this.exchanges);
  }

  changed() {
    this.saveExchanges();
    this.show();
  }

  show() {
    this.find("form .start").disabled = Boolean(this.running);
    this.find(".stop").hidden = !this.running;
    if (!this.running && this.find(".alert").textContent === BUSY) this.say("");
    this.showExchanges();
    this.running?.view.update(this.running.progress);
  }

  stop() {
    this.running?.controller.abort();
    this.running = null;
    this.changed();
  }

  // Keeps the exchanges for which `keeps` holds. The answer to another must not come back afterwards.
  keepOnly(keeps) {
    this.exchanges = this.exchanges.filter(keeps);
    if (this.running && !this.exchanges.includes(this.running.exchange)) this.stop();
    else this.changed();
    deleteUnusedFiles();
  }

  // Fills in the exchange's reply. Until that has ended, what is saved says that it was stopped.
  async run(exchange, route, turns, settings) {
    const reply = (exchange.reply = { text: "", pictures: [], note: "Stopped." });
    const running = { exchange, controller: new AbortController(), progress: { words: "Sending…" } };
    const [started, { signal }] = [Date.now(), running.controller];
    this.running = running;
    this.changed();
    this.reveal();
    try {
      const { messages, ids } = asMessages(turns);
      const model = document.querySelector("#model").value || served.name;
      for await (const news of post(route, { ...settings, model, messages }, ids, signal)) {
        if (signal.aborted) return;
        reply.text += news.text ?? "";
        if (news.done) Object.assign(reply, { note: news.note ?? "", pictures: (news.pictures ?? []).map(kept) });
        if (news.text) this.saveExchanges();
        const doing = reply.text ? "Writing" : news.share ? `Drawing, ${Math.floor(100 * news.share)}%` : WAITING[route];
        running.progress = { words: `${doing}… ${Math.floor((Date.now() - started) / 1000)} s`, share: news.share };
        running.view.update(running.progress);
      }
    } catch (error) {
      if (signal.aborted) return;
      Object.assign(reply, { note: this.inOwnWords(error), failed: true });
    }
    this.running = null;
    this.changed();
  }

  // The server names a setting as the API does.
  inOwnWords({ message, param }) {
    const label = param && this.form.elements[param]?.labels?.[0].textContent.trim();
    return label ? message.replace(new RegExp(`\\b${param}\\b`), label) : message;
  }
}

function kept({ png, ...more }) {
  return { ...keepPicture(png, "image/png"), ...more };
}
