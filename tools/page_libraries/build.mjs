// Bundles the libraries of the layer graph into one script, and gathers their licences.
import {readFileSync, writeFileSync} from "node:fs";
import {buildSync} from "esbuild";

const out = "../../graphtap/render/templates/libraries";
const contents = `
  export {Graph, layout} from "@dagrejs/dagre";
  export {select} from "d3-selection";
  export {zoom, zoomIdentity} from "d3-zoom";`;
const {metafile} = buildSync({
  stdin: {contents, resolveDir: "."}, outfile: `${out}.min.js`, globalName: "libraries",
  bundle: true, minify: true, metafile: true, legalComments: "none",
});
const bundled = Object.keys(metafile.inputs).flatMap(path => path.match(/node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []);
// dagre's own bundle holds graphlib.
const licences = [...new Set([...bundled, "node_modules/@dagrejs/graphlib"])].sort().map(folder => {
  const {name, version} = JSON.parse(readFileSync(`${folder}/package.json`));
  return `${name} ${version}\n\n${readFileSync(`${folder}/LICENSE`, "utf8").trim()}\n`;
});
writeFileSync(`${out}.LICENSE.txt`, licences.join("\n\n"));
