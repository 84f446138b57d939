"""Speed, memory and quality, beside the peers. `docs/performance.md` lists them."""
