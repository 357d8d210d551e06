package ai.treelr.example;

import ai.onnxruntime.OrtException;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.LongStream;

/** Scores a file of rows, and prints the latency of a call. */
public final class Main {
  private static final String USAGE =
      """
      Usage: java -jar score.jar MODEL.onnx ROWS.tsv [--output SCORES.tsv] [--kernel LIBRARY] [--batch 1,16]
                                 [--threads 1] [--seconds 1] [--swaps 0] [--ids text]
      With --ids int it supplies the columns of X_int as integers.
      With --swaps N it keeps scoring until it has swapped in N new versions of MODEL.onnx.""";
  private static final Map<String, String> DEFAULTS = Map.of("--output", "", "--kernel", "", "--batch", "1",
      "--threads", "1", "--seconds", "1", "--swaps", "0", "--ids", "text");
  private static final int MAX_SAMPLES = 1_000_000; // a thread

  private final Map<String, String> options = new HashMap<>(DEFAULTS);
  private final Path model;
  private final Path rowsFile;
  private long seen;
  private int swapsLeft;

  private Main(String[] args) {
    if (args.length < 2 || args.length % 2 != 0) {
      throw new IllegalArgumentException(USAGE);
    }
    for (int at = 2; at < args.length; at += 2) {
      if (options.put(args[at], args[at + 1]) == null) {
        throw new IllegalArgumentException(USAGE);
      }
    }
    if (!options.get("--ids").matches("text|int")) {
      throw new IllegalArgumentException(USAGE);
    }
    model = Path.of(args[0]);
    rowsFile = Path.of(args[1]);
    seen = model.toFile().lastModified();
  }

  public static void main(String[] args) throws InterruptedException {
    try {
      new Main(args).run();
    } catch (IOException | OrtException | ExecutionException | RuntimeException error) {
      System.err.println(error);
      System.exit(2);
    }
  }

  private void run() throws IOException, OrtException, ExecutionException, InterruptedException {
    int threads = atLeast(1, options.get("--threads"));
    int swaps = atLeast(0, options.get("--swaps"));
    double seconds = Double.parseDouble(options.get("--seconds"));
    Path kernel = options.get("--kernel").isEmpty() ? null : Path.of(options.get("--kernel"));
    boolean intIds = options.get("--ids").equals("int");
    try (Scorer scorer = new Scorer(model, new Scorer.Options(kernel, null, Scorer::fillByName, 1, intIds))) {
      describe("loaded", scorer.info());
      Rows rows = Rows.read(rowsFile, scorer.layout());
      for (String text : options.get("--batch").split(",")) {
        int size = atLeast(1, text);
        List<Scorer.Batch> batches = new ArrayList<>();
        for (int first = 0; first < rows.records().size(); first += size) {
          batches.add(rows.batch(first, size));
        }
        underLoad(scorer, batches, threads, seconds); // warms up the JIT
        swapsLeft = swaps;
        swaps = 0;
        long[] nanos = underLoad(scorer, batches, threads, seconds);
        System.out.printf(Locale.ROOT, "timed batch=%d threads=%d calls=%d p50_us=%.2f p99_us=%.2f%n", size, threads,
            nanos.length, nanos[nanos.length / 2] / 1e3, nanos[(int) (nanos.length * 0.99)] / 1e3);
      }
      if (!options.get("--output").isEmpty()) {
        Path output = Path.of(options.get("--output"));
        if (Files.exists(output) && (Files.isSameFile(output, model) || Files.isSameFile(output, rowsFile))) {
          throw new IllegalArgumentException("--output names one of the inputs");
        }
        Rows.writeScores(output, scorer.score(rows.batch(0, rows.records().size())));
      }
    }
  }

  /** Scores on several threads, while this one watches the file. Gives the nanoseconds of the calls, sorted. */
  private long[] underLoad(Scorer scorer, List<Scorer.Batch> batches, int threads, double seconds)
      throws ExecutionException, InterruptedException {
    AtomicBoolean stop = new AtomicBoolean();
    List<FutureTask<long[]>> workers = new ArrayList<>();
    while (workers.size() < threads) {
      FutureTask<long[]> worker = new FutureTask<>(() -> keepScoring(scorer, batches, stop));
      workers.add(worker);
      new Thread(worker).start();
    }
    for (long start = System.nanoTime(); swapsLeft > 0 || System.nanoTime() - start < seconds * 1e9; ) {
      Thread.sleep(20);
      if (swapsLeft > 0) {
        swapIfChanged(scorer);
      }
    }
    stop.set(true);
    LongStream.Builder nanos = LongStream.builder();
    for (FutureTask<long[]> worker : workers) {
      Arrays.stream(worker.get()).forEach(nanos);
    }
    return nanos.build().sorted().toArray();
  }

  /** The nanoseconds of the latest calls, each with other rows than the one before. */
  private static long[] keepScoring(Scorer scorer, List<Scorer.Batch> batches, AtomicBoolean stop) throws OrtException {
    long[] nanos = new long[MAX_SAMPLES];
    long call = 0;
    do {
      Scorer.Batch batch = batches.get((int) (call % batches.size()));
      long start = System.nanoTime();
      scorer.score(batch);
      nanos[(int) (call++ % MAX_SAMPLES)] = System.nanoTime() - start;
    } while (!stop.get());
    return Arrays.copyOf(nanos, (int) Math.min(call, MAX_SAMPLES));
  }

  /** Looks at the file once. treelr-export replaces it in one step, so it is never seen half written. */
  private void swapIfChanged(Scorer scorer) {
    long written = model.toFile().lastModified();
    if (written == 0 || written == seen) {
      return;
    }
    seen = written;
    try {
      scorer.swap(model);
      swapsLeft--;
      describe("swapped", scorer.info());
    } catch (IOException | OrtException | RuntimeException error) {
      System.err.println("Keeping the old model: " + error.getMessage());
    }
  }

  private static void describe(String event, Scorer.ModelInfo info) {
    System.out.printf(Locale.ROOT, "%s model=%.12s engine=%s golden_rows=%d%n", event, info.hash(), info.engine(),
        info.goldenRows());
  }

  private static int atLeast(int least, String text) {
    if (!text.matches("[0-9]{1,9}") || Integer.parseInt(text) < least) {
      throw new IllegalArgumentException(USAGE);
    }
    return Integer.parseInt(text);
  }
}
