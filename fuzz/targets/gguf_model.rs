#![no_main]

stepserve_fuzz::target!(stepserve::fuzzing::GGUF_MODEL);
