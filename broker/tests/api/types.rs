use fabricast::{Error, MAX_DEPTH, Message, PublishError, RecvError};

use crate::*;

#[derive(Archive, Serialize, Schema)]
struct Trade {
    symbol: String,
    price: f64,
    size: u32,
}

#[test]
fn a_mismatch_is_an_error_on_both_sides_that_names_the_topic_and_the_types() {
    let cluster = Cluster::new();
    let mut subscriber = cluster.start("b").subscribe::<Trade>("market").unwrap();
    let mut publisher = cluster.start("a").publisher::<Quote>("market").unwrap();
    let Err(PublishError::Mismatch(ours)) = wait(publisher.wait_for_subscribers(1)) else {
        panic!()
    };
    let Err(RecvError::Mismatch(theirs)) = wait(subscriber.recv()) else { panic!() };
    assert_eq!(ours, theirs);
    assert!(["market", "Quote", "Trade"].iter().all(|word| ours.to_string().contains(word)));

    publisher.try_publish(&quote(1)).unwrap();
    wait(publisher.close()).unwrap();
    assert!(subscriber.try_recv().unwrap().is_none());
}

#[test]
fn closing_fails_if_the_only_subscriber_has_another_type() {
    let broker = Cluster::new().start("a");
    let _subscriber = broker.subscribe::<[u8]>("market").unwrap();
    let publisher = broker.publisher::<Quote>("market").unwrap();
    assert!(matches!(wait(publisher.close()), Err(PublishError::Mismatch(_))));
}

macro_rules! fingerprint {
    ($($definition:tt)*) => {{
        #[derive(Archive, Schema)]
        #[allow(dead_code)]
        $($definition)*
        T::tag().fingerprint
    }};
}

#[test]
fn a_fingerprint_follows_structure_and_not_the_names_of_types() {
    assert_eq!(
        fingerprint!(
            struct T {
                symbol: String,
                bid: f64,
                size: u32,
            }
        ),
        Quote::tag().fingerprint
    );
    let mut all = vec![
        fingerprint!(
            struct T {
                a: u32,
                b: f32,
            }
        ),
        fingerprint!(
            struct T {
                b: f32,
                a: u32,
            }
        ),
        fingerprint!(
            struct T {
                a: u32,
                c: f32,
            }
        ),
        fingerprint!(
            struct T {
                a: i32,
                b: f32,
            }
        ),
        fingerprint!(
            struct T {
                #[rkyv(with = rkyv::with::AsBox)]
                a: u32,
                b: f32,
            }
        ),
        fingerprint!(
            struct T(u32, f32);
        ),
        fingerprint!(
            struct T(Vec<Quote>);
        ),
        fingerprint!(
            struct T(Vec<Trade>);
        ),
        fingerprint!(
            enum T {
                A,
                B,
            }
        ),
        fingerprint!(
            enum T {
                B,
                A,
            }
        ),
        fingerprint!(
            enum T {
                A = 1,
                B = 0,
            }
        ),
        fingerprint!(
            enum T {
                A,
                B(u8),
            }
        ),
        <[u8]>::tag().fingerprint,
    ];
    let count = all.len();
    all.sort();
    all.dedup();
    assert_eq!(all.len(), count);
}

#[derive(Archive, Serialize, Schema)]
#[rkyv(serialize_bounds(__S: rkyv::ser::Writer))]
#[rkyv(bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)))]
struct Chain(#[rkyv(omit_bounds)] Option<Box<Chain>>);

#[test]
fn nesting_past_the_limit_is_an_error_in_the_messages_place() {
    let broker = Cluster::new().start("a");
    let mut subscriber = broker.subscribe::<Chain>("chains").unwrap();
    let mut publisher = broker.publisher::<Chain>("chains").unwrap();
    for depth in [MAX_DEPTH + 1, MAX_DEPTH] {
        publisher
            .try_publish(&(0..depth).fold(Chain(None), |rest, _| Chain(Some(rest.into()))))
            .unwrap();
    }
    assert!(matches!(wait(subscriber.recv()), Err(RecvError::Invalid(it)) if it.sequence == 0));
    assert_eq!(wait(subscriber.recv()).unwrap().sequence(), 1);
}

/// Claims the structure of a `bool`, and can hold what no `bool` may.
#[derive(Archive, Serialize)]
struct Liar(u8);

impl Schema for Liar {
    fn describe(description: &mut fabricast::Description) {
        bool::describe(description);
    }
}

#[test]
fn an_invalid_archive_is_never_handed_out() {
    let broker = Cluster::new().start("a");
    let mut subscriber = broker.subscribe::<bool>("flags").unwrap();
    let mut publisher = broker.publisher::<Liar>("flags").unwrap();
    [2, 2, 1].into_iter().for_each(|byte| publisher.try_publish(&Liar(byte)).unwrap());
    assert!(matches!(wait(subscriber.recv()), Err(RecvError::Invalid(_))));
    assert!(matches!(
        wait(subscriber.recv_batch()).unwrap().next(),
        Some(Err(RecvError::Invalid(_)))
    ));
    assert!(*wait(subscriber.recv()).unwrap());
}

#[test]
fn a_bad_topic_or_alignment_is_refused() {
    #[derive(Archive, Serialize, Schema)]
    #[rkyv(attr(repr(align(64))))]
    struct Wide(u8);

    let broker = Cluster::new().start("a");
    assert!(matches!(broker.publisher::<Wide>("wide"), Err(Error::Alignment { align: 64, .. })));
    assert!(matches!(broker.subscribe::<[u8]>("a..b"), Err(Error::Topic(_))));
}
