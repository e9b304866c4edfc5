"""Score the search on recorded tuning spaces. See docs/search.md."""

from foretune.autotune.sampler.replay import main

if __name__ == "__main__":
    raise SystemExit(main())
