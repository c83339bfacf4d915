// The login form, which is shown if the server has users.

import { buildApiUrl, sendRequest } from "../lib/api.js";
import { getElement } from "../lib/dom.js";
import { showFailure } from "./connection.js";

const SESSION_URL = buildApiUrl("session");
const form = /** @type {HTMLFormElement} */ (getElement("login"));
const logoutButton = getElement("log-out");

/** Resolves once the browser has a session, or needs none. */
export async function ensureLoggedIn() {
  let { login_needed, name } = await sendRequest(SESSION_URL);
  if (login_needed && name === null) {
    form.hidden = false;
    form.querySelector("input")?.focus();
    name = await waitForLogin();
    form.hidden = true;
    form.reset();
  }
  logoutButton.title = logoutButton.ariaLabel = `Log out ${name}`;
  logoutButton.hidden = name === null;
}

/** @returns {Promise<string>} The user's name. */
function waitForLogin() {
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      const body = JSON.stringify(Object.fromEntries(new FormData(form)));
      sendRequest(SESSION_URL, { method: "POST", body }).then(
        ({ name }) => resolve(name),
        (error) => form.querySelector("output")?.replaceChildren(`Sorry, ${error.message}.`),
      );
    };
  });
}

logoutButton.addEventListener("click", () => {
  sendRequest(SESSION_URL, { method: "DELETE" }).then(() => location.reload(), showFailure);
});
