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
    assert!(matches!(broker.subscribe::<[u8]>("a..b"), Err(Error::Name(_))));
}

mod old {
    #[derive(rkyv::Archive, rkyv::Serialize, fabricast::Schema)]
    pub struct Quote {
        pub symbol: String,
        pub bid: f32,
    }
}

#[test]
fn a_subscriber_converts_the_older_types_that_it_declares() {
    let cluster = Cluster::new();
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let upgrade = |it: &old::ArchivedQuote| Quote {
        symbol: it.symbol.repeat(9),
        bid: it.bid.to_native().into(),
        size: 0,
    };
    let options = SubscriberOptions::new().also_accept::<old::Quote>(upgrade);
    let mut subscriber = b.subscribe_with::<Quote>("quotes", options).unwrap();
    let (mut older, mut newer) =
        (a.publisher::<old::Quote>("quotes").unwrap(), a.publisher::<Quote>("quotes").unwrap());
    wait(older.wait_for_subscribers(1)).and(wait(newer.wait_for_subscribers(1))).unwrap();

    (0..100).for_each(|len| {
        older
            .try_publish_keyed("k", &old::Quote { symbol: "x".repeat(len * 50), bid: 2.0 })
            .unwrap()
    });
    for sequence in 0..100 {
        let sample = wait(subscriber.recv()).unwrap();
        assert_eq!((sample.sequence(), sample.key()), (sequence, &b"k"[..]));
        assert_eq!((sample.symbol.len() as u64, sample.bid.to_native()), (sequence * 450, 2.0));
    }
    newer.try_publish(&quote(5)).unwrap();
    assert_eq!(wait(subscriber.recv()).unwrap().size, 5);
}

#[test]
fn a_mismatch_names_the_first_field_that_differs() {
    #[derive(Archive, Serialize, Schema)]
    #[expect(dead_code)]
    enum Book<T> {
        Empty,
        Full { depth: (u8, u8), levels: Vec<T> },
    }
    #[derive(Archive, Serialize, Schema)]
    struct Longer {
        symbol: String,
        bid: f32,
        ask: f32,
    }
    fn difference<A: fabricast::Encode, B: fabricast::Decode>() -> String {
        let broker = Cluster::new().start("a");
        let (_publisher, mut subscriber) =
            (broker.publisher::<A>("t"), broker.subscribe::<B>("t").unwrap());
        wait(subscriber.recv()).unwrap_err().to_string().split_once("differ at ").unwrap().1.into()
    }
    assert_eq!(
        difference::<Book<old::Quote>, Book<Quote>>(),
        "`Full.levels.bid`: the publisher has bid:f32, the subscriber bid:f64"
    );
    assert_eq!(
        difference::<old::Quote, Longer>(),
        "`ask`: the publisher has nothing, the subscriber ask:f32"
    );
}
