// The light or dark theme: the system's, unless the user has selected the other.

import { repaintAll } from "../charts/canvas.js";
import { getElement } from "../lib/dom.js";

const STORAGE_KEY = "tidemill-theme";
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");

/**
 * Runs `operation` on localStorage. If the browser forbids that, the selection lasts until the page closes.
 * @template T
 * @param {(storage: Storage) => T} operation
 */
function withStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    return undefined;
  }
}

export function initializeTheme() {
  const button = getElement("theme");
  let selectedTheme = withStorage((storage) => storage.getItem(STORAGE_KEY));
  const getSystemTheme = () => (darkModeQuery.matches ? "dark" : "light");
  const applyTheme = () => {
    document.documentElement.style.colorScheme = selectedTheme || getSystemTheme();
    button.ariaPressed = String((selectedTheme || getSystemTheme()) === "dark");
    repaintAll();
  };
  button.addEventListener("click", () => {
    const oppositeTheme = (selectedTheme || getSystemTheme()) === "dark" ? "light" : "dark";
    selectedTheme = oppositeTheme === getSystemTheme() ? "" : oppositeTheme;
    withStorage((storage) => storage.setItem(STORAGE_KEY, selectedTheme ?? ""));
    applyTheme();
  });
  darkModeQuery.addEventListener("change", applyTheme);
  applyTheme();
}
