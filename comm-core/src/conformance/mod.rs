//! The test suite that every backend passes.
//!
//! A backend's test file is one call of [`conformance_suite!`](crate::conformance_suite).

pub mod collectives;
pub mod device;
pub mod faults;
pub mod groups;
pub mod lifetime;
pub mod messages;

pub use crate::testing::{DeviceMemory, on_each_rank, unbuffered_groups};
use crate::{CommResult, Group, Limits};

/// Forms a job of so many ranks under these limits, and returns its groups in rank order.
pub type Factory = fn(usize, Limits) -> Vec<Group>;

/// Runs `body` on every rank, and fails the test if any of them returns an error.
fn succeed(ranks: Vec<Group>, body: impl Fn(Group) -> CommResult<()> + Clone + Send + 'static) {
    for (rank, result) in on_each_rank(ranks, body).into_iter().enumerate() {
        result.unwrap_or_else(|error| panic!("rank {rank} failed: {error}"));
    }
}

/// Defines a `#[test]` for every case of the suite, over a [`Factory`].
///
/// With `collectives:` before the factory, only for the cases that need no buffering. With
/// `device:` and a [`Devices`](crate::conformance::device::Devices) type in its place, for device
/// memory. With `progress:`, the further cases for a backend that [announces
/// progress](crate::transport::Transport::announce_progress).
#[macro_export]
macro_rules! conformance_suite {
    (device: $devices:ty) => {
        $crate::conformance_suite!(@device $devices:
            device_messages_of_every_type_go_round_the_ring,
            device_spans_are_gathered_and_scattered,
            device_and_host_messages_keep_one_order_and_move_while_nobody_waits,
            a_device_message_of_the_wrong_tag_type_or_shape_fails_every_rank,
            a_device_message_is_not_received_into_host_memory,
            device_sends_that_wait_on_each_other_end_at_the_deadline);
    };
    (@device $devices:ty: $($case:ident),*) => {$(
        #[test]
        fn $case() {
            $crate::conformance::device::$case::<$devices>();
        }
    )*};
    (progress: $factory:expr) => {
        $crate::conformance_suite!(@cases $factory, lifetime:
            a_rank_that_makes_progress_may_be_waited_for_through_a_chain,
            ranks_that_wait_on_each_other_fail_while_another_makes_progress,
            the_deadline_runs_from_the_end_of_progress);
    };
    (collectives: $factory:expr) => {
        $crate::conformance_suite!(@cases $factory, collectives:
            a_barrier_holds_every_rank_until_the_last,
            parts_of_any_lengths_reach_their_places,
            all_reduce_gives_every_rank_the_same_bits,
            reductions_reach_a_root_or_are_scattered_unevenly,
            every_number_type_has_every_reduction,
            reductions_wrap_integers_and_keep_nan,
            a_mean_neither_wraps_nor_overflows,
            bad_roots_and_counts_are_refused_on_every_rank_and_end_nothing,
            different_collectives_fail_on_every_rank);
        $crate::conformance_suite!(@cases $factory, groups:
            subgroups_are_chosen_by_colour_and_ordered_by_key,
            every_group_has_an_id_of_its_own,
            an_error_in_a_subgroup_names_ranks_as_the_job_does,
            small_calls_take_few_steps_and_large_ones_send_few_bytes);
    };
    (@cases $factory:expr, $module:ident: $($(#[$note:meta])* $case:ident),*) => {$(
        #[test]
        $(#[$note])*
        fn $case() {
            $crate::conformance::$module::$case($factory);
        }
    )*};
    ($factory:expr) => {
        $crate::conformance_suite!(collectives: $factory);
        $crate::conformance_suite!(@cases $factory, messages:
            the_ring_passes_tensors_on,
            every_dtype_and_shape_travels_bit_for_bit,
            any_two_ranks_keep_their_order,
            spans_are_gathered_and_scattered,
            groups_and_barriers_overtake_a_waiting_message,
            all_may_send_before_any_receives,
            senders_wait_past_the_buffering_limit,
            transfers_progress_while_nobody_waits,
            slices_land_in_the_callers_buffer,
            a_sent_slice_may_be_overwritten_at_once,
            many_small_messages_keep_their_order_whichever_way_they_go,
            #[ignore = "needs 5 GiB of memory"]
            a_message_over_4_gib_arrives_whole,
            a_waker_may_post,
            a_request_is_a_future);
        $crate::conformance_suite!(@cases $factory, faults:
            bad_arguments_are_refused_and_end_nothing,
            a_wrong_tag_type_or_shape_fails_every_rank,
            a_slice_of_the_wrong_length_or_type_fails_every_rank,
            a_panic_reaches_ranks_that_wait_on_others,
            the_first_error_repeats,
            a_message_outlives_its_sender,
            waiting_on_a_rank_that_left_is_an_error,
            the_rest_go_on_when_ranks_leave,
            the_deadline_says_who_waits_for_what);
        $crate::conformance_suite!(@cases $factory, lifetime:
            a_caught_panic_ends_the_job_if_it_cuts_a_call_short,
            a_rank_that_closes_leaves_while_its_clones_live,
            closing_during_a_call_ends_the_job);
    };
}
