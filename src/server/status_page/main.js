// Reads /status once a second while the page is in view.

function setState(text, kind, problems = []) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${kind}` });
  document.body.classList.toggle("stale", text === "unreachable");
  show(byId("problems"), problems.map(problem));
}

function askForToken() {
  const reason = token ? "That is not one of the server's tokens." : "This server needs a token.";
  byId("login-reason").textContent = `${reason} Enter one from its --token_file.`;
  byId("login").hidden = false;
  byId("raw").hidden = document.querySelector("main").hidden = true;
  byId("token").focus();
  setState("locked", "");
}

function showStatus(status) {
  const failures = status.failed_loads.map(({ name, error }) => `${name} did not load: ${error}`);
  setState(status.ready ? "ready" : "not ready", status.ready ? "good" : "bad", failures);
  byId("version").textContent = status.version;
  document.querySelector("main").hidden = false;
  showTotals(status);
  follow(status.models);
  const filter = byId("filter");
  filter.hidden = !filter.value && Math.max(status.models.length, status.services.length) <= MOST_CARDS;
  filter.oninput = () => {
    showCards("services", status.services, serviceCard);
    showModels(status.models);
  };
  filter.oninput();
  offer(status.services);
}

async function refresh() {
  let pause = 1000;
  try {
    if (!document.hidden) {
      const response = await call("status", { signal: AbortSignal.timeout(5000) });
      if (response.status === 401) return askForToken();
      if (!response.ok) throw new Error(await response.text());
      const text = await response.text();
      // A millisecond for each 200 bytes, so that watching hundreds of models costs the server little.
      pause = Math.max(pause, text.length / 200);
      showStatus(JSON.parse(text));
    }
  } catch (cause) {
    setState("unreachable", "bad", [`/status cannot be read (${cause.message}). Trying again each second.`]);
  }
  setTimeout(refresh, pause);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  // A header can hold only ASCII, and so can a token.
  token = byId("token").value.trim().replace(/[^!-~]/g, " ").trim() || "none";
  byId("login").reset();
  byId("login").hidden = true;
  refresh();
};
refresh();
