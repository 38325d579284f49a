// JSON in the browser's stores, which may be full or switched off.

// Apps that are mounted under different paths of one site share the stores.
const PREFIX = `tokenloom:${location.pathname}:`;

function storeOf(area) {
  return {
    /** Returns a value, or null if it is missing or cannot be read. */
    read(name) {
      try {
        return JSON.parse(window[area].getItem(PREFIX + name));
      } catch {
        return null;
      }
    },
    /** Stores a value, or removes it for null. Returns whether that worked. */
    write(name, value) {
      try {
        if (value === null) window[area].removeItem(PREFIX + name);
        else window[area].setItem(PREFIX + name, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
    names() {
      try {
        const own = Object.keys(window[area]).filter((key) => key.startsWith(PREFIX));
        return own.map((key) => key.slice(PREFIX.length));
      } catch {
        return [];
      }
    },
  };
}

export const lasting = storeOf("localStorage");
export const perTab = storeOf("sessionStorage");
