#![no_main]

stepserve_fuzz::target!(stepserve::fuzzing::TOOL_CALLS);
