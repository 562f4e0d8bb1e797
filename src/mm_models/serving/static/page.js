// Fits the page to the model, and starts its tabs.

import { ChatTab } from "./chat.js";
import { askWhatIsServed, served } from "./server.js";
import { load, openStorage, save } from "./storage.js";
import { WorkbenchTab } from "./workbench.js";

const all = (selector) => [...document.querySelectorAll(selector)];
const tabs = {};
let current;

function fitToModel() {
  document.title = document.querySelector("h1").textContent = served.name;
  const settings = document.querySelector("template").content;
  for (const fieldset of all(".drawing-settings")) fieldset.append(settings.cloneNode(true));
  for (const part of all("[data-needs]")) if (!served.abilities.includes(part.dataset.needs)) part.remove();
  document.querySelector("nav").hidden = all("[role=tab]").length < 2;

  const choice = document.querySelector("#model");
  choice.append(new Option("No adapter", served.name), ...served.adapters.map((name) => new Option(name, name)));
  choice.hidden = !served.adapters.length;
  choice.selectedIndex = served.adapters.indexOf(load("adapter")) + 1;
  choice.onchange = () => save("adapter", choice.value);
}

function choose(name) {
  current = tabs[name] ?? tabs.chat;
  save("tab", current.name);
  for (const tab of Object.values(tabs)) tab.section.hidden = tab !== current;
  for (const label of all("[role=tab]")) label.ariaSelected = label.getAttribute("aria-controls") === current.name;
  if (matchMedia("(pointer: fine)").matches) current.box.focus(); // a phone's keyboard would cover the tab
}

function takeFiles(event, { files, types }) {
  // Office programs add a picture of the text that was copied from them.
  if (!files.length || types.includes("text/rtf")) return;
  event.preventDefault();
  current.attach([...files]);
}

function start() {
  openStorage(served.name);
  fitToModel();
  for (const section of all("section")) {
    const tab = (tabs[section.id] = new (section.id === "chat" ? ChatTab : WorkbenchTab)(section));
    tab.setFiles(tab.files);
    tab.show();
  }
  for (const label of all("[role=tab]")) label.onclick = () => choose(label.getAttribute("aria-controls"));
  choose(load("tab"));

  addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
  addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("edit-picture", ({ detail }) => {
    tabs.edit.setFiles([{ ...detail, copy: { id: detail.id } }]);
    choose("edit");
    tabs.edit.section.scrollTop = 0;
  });
}

askWhatIsServed().then(start, (error) => (document.querySelector("#trouble").textContent = error.message));
