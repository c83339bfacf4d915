// Builds elements. Strings only ever become text nodes, so nothing that a device sends can be markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === null || value === undefined) continue;
    element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function createSvgElement(tag, attributes, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id */
export function getElement(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Makes the content of `parent` equal to `children` by changing only what differs, so that focus,
 * selection and scrolling survive a refresh. Listeners on the children are not carried over.
 * @param {Element} parent
 * @param {(Child | Child[])[]} children
 */
export function patchContent(parent, ...children) {
  patchChildren(parent, h("div", {}, ...children));
}

/**
 * @param {Element} parent
 * @param {Element} template
 */
function patchChildren(parent, template) {
  const currentNodes = [...parent.childNodes];
  const targetNodes = [...template.childNodes];
  for (const extraNode of currentNodes.slice(targetNodes.length)) extraNode.remove();
  targetNodes.forEach((node, index) => {
    const currentNode = currentNodes[index];
    if (!currentNode) parent.append(node);
    else if (currentNode.isEqualNode(node)) return;
    else if (
      currentNode instanceof Element &&
      node instanceof Element &&
      currentNode.tagName === node.tagName
    ) {
      for (const name of currentNode.getAttributeNames())
        if (!node.hasAttribute(name)) currentNode.removeAttribute(name);
      for (const { name, value } of node.attributes) currentNode.setAttribute(name, value);
      patchChildren(currentNode, node);
    } else currentNode.replaceWith(node);
  });
}
