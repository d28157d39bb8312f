//! Tells valgrind where our allocators' buffers begin and end, or it would see only whole blocks and mappings.
//!
//! No call here touches the memory that it names, and outside valgrind each is a few idle instructions.

unsafe extern "C" {
    #[link_name = "stepserve_memcheck_is_running"]
    pub safe fn is_running() -> bool;
    /// Any access is an error.
    #[link_name = "stepserve_memcheck_forbid"]
    pub safe fn forbid(start: *const u8, bytes: usize);
    /// A result that depends on a byte that has not been written since is an error.
    #[link_name = "stepserve_memcheck_allow_unwritten"]
    pub safe fn allow_unwritten(start: *const u8, bytes: usize);
    #[link_name = "stepserve_memcheck_allow"]
    pub safe fn allow(start: *const u8, bytes: usize);
}
