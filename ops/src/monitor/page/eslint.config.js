import js from "@eslint/js";
import globals from "globals";

const PARSE_MARKUP = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-shadow": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...PARSE_MARKUP.map((property) => ({ property, message: "What a peer says must stay text." })),
      ],
    },
  },
];
