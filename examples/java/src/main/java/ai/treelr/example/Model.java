package ai.treelr.example;

import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.TensorInfo;
import ai.treelr.example.Scorer.Batch;
import ai.treelr.example.Scorer.Layout;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/** One loaded file, checked against its golden rows. */
final class Model implements AutoCloseable {
  private static final int FORMAT_VERSION = 2;
  private static final int GOLDEN_VERSION = 1;
  private static final OrtEnvironment ENV = OrtEnvironment.getEnvironment();
  // Given a heap array, onnxruntime allocates native memory on each call, which only a garbage collection frees.
  private static final ThreadLocal<ByteBuffer> SCRATCH = new ThreadLocal<>();

  final Layout layout;
  final Scorer.ModelInfo info;
  private final OrtSession.SessionOptions sessionOptions = new OrtSession.SessionOptions();
  private OrtSession session;
  private final int[] numbers;
  private final int[] text;
  private final boolean float64;
  private final Set<String> output;

  Model(Path file, Scorer.Options options) throws IOException, OrtException {
    try {
      sessionOptions.setIntraOpNumThreads(options.threadsPerCall());
      if (options.kernelLibrary() != null) {
        sessionOptions.registerCustomOpLibrary(options.kernelLibrary().toAbsolutePath().toString());
      }
      // One read, so that the graph, its columns and its golden rows all come from the same version of the file.
      session = ENV.createSession(ModifiedUtf8.encodeCategories(Files.readAllBytes(file)), sessionOptions);
      Map<String, String> metadata = session.getMetadata().getCustomMetadata();
      if (!metadata.containsKey("treelr.format")) {
        throw new IllegalArgumentException(file + " was not written by treelr-export");
      }
      versioned(metadata, "treelr.format", FORMAT_VERSION);

      JsonObject inputs = JsonParser.parseString(metadata.get("treelr.inputs")).getAsJsonObject();
      Layout own = new Layout(strings(inputs.get("X")), strings(inputs.get("X_text")));
      layout = Objects.requireNonNullElse(options.layout(), own);
      numbers = places(own.numbers(), layout.numbers(), "numeric");
      text = places(own.text(), layout.text(), "text");
      float64 = ((TensorInfo) session.getInputInfo().get("X").getInfo()).type == OnnxJavaType.DOUBLE;

      List<String> classes = strings(JsonParser.parseString(metadata.get("treelr.classes")));
      String name = classes.isEmpty() ? "prediction" : "probabilities";
      output = Set.of(name);
      int width = (int) ((TensorInfo) session.getOutputInfo().get(name).getInfo()).getShape()[1];
      String hash = JsonParser.parseString(metadata.get("treelr.source")).getAsJsonObject().get("hash").getAsString();
      String engine = runsOnKernel(metadata.get("treelr.probe")) ? "kernel" : "onnxruntime";
      info = new Scorer.ModelInfo(hash, engine, classes, width, checkGoldenRows(metadata, options.fill(), width));
    } catch (IOException | OrtException | RuntimeException error) {
      close();
      throw error;
    }
  }

  float[] score(Batch batch) throws OrtException {
    if (batch.numbers().length != (long) batch.rows() * layout.numbers().size()
        || batch.text().length != (long) batch.rows() * layout.text().size()) {
      throw new IllegalArgumentException("The batch does not hold one value for each row and column of the layout");
    }
    if (batch.rows() == 0) {
      return new float[0];
    }
    try (OnnxTensor x = numberTensor(batch);
        OnnxTensor labels = text.length == 0 ? null : textTensor(batch);
        var result = session.run(labels == null ? Map.of("X", x) : Map.of("X", x, "X_text", labels), output)) {
      return ((OnnxTensor) result.get(0)).getFloatBuffer().array();
    }
  }

  @Override
  public void close() throws OrtException {
    try (sessionOptions) { // they hold the kernel library, so they close last
      if (session != null) {
        session.close();
      }
    }
  }

  private OnnxTensor numberTensor(Batch batch) throws OrtException {
    int size = Math.multiplyExact(batch.rows() * numbers.length, Double.BYTES);
    if (SCRATCH.get() == null || SCRATCH.get().capacity() < size) {
      SCRATCH.set(ByteBuffer.allocateDirect(Math.max(size, Double.BYTES)).order(ByteOrder.nativeOrder()));
    }
    ByteBuffer bytes = SCRATCH.get().clear();
    double[] supplied = batch.numbers();
    for (int row = 0, stride = layout.numbers().size(); row < batch.rows(); row++) {
      for (int place : numbers) {
        if (float64) {
          bytes.putDouble(supplied[row * stride + place]);
        } else {
          bytes.putFloat((float) supplied[row * stride + place]);
        }
      }
    }
    long[] shape = {batch.rows(), numbers.length};
    return OnnxTensor.createTensor(ENV, bytes.flip(), shape, float64 ? OnnxJavaType.DOUBLE : OnnxJavaType.FLOAT);
  }

  private OnnxTensor textTensor(Batch batch) throws OrtException {
    String[] cells = new String[batch.rows() * text.length];
    for (int row = 0, at = 0, stride = layout.text().size(); row < batch.rows(); row++) {
      for (int place : text) {
        cells[at++] = Objects.requireNonNullElse(batch.text()[row * stride + place], "");
      }
    }
    return OnnxTensor.createTensor(ENV, cells, new long[] {batch.rows(), text.length});
  }

  /** onnxruntime falls back to standard operators without a word, so the file holds a tiny model that tells. */
  private boolean runsOnKernel(String probeHex) throws OrtException {
    if (probeHex == null) {
      return false;
    }
    try (OrtSession probe = ENV.createSession(HexFormat.of().parseHex(probeHex), sessionOptions);
        OrtSession.Result result = probe.run(Map.of())) {
      return ((OnnxTensor) result.get(0)).getFloatBuffer().get() == 1;
    }
  }

  private int checkGoldenRows(Map<String, String> metadata, Scorer.Fill fill, int width) throws OrtException {
    if (!metadata.containsKey("treelr.golden")) {
      return 0;
    }
    List<JsonElement> rows = versioned(metadata, "treelr.golden", GOLDEN_VERSION).getAsJsonArray("rows").asList();
    Map<String, Object> cells = new HashMap<>();
    Batch batch = new Batch(rows.size(), layout);
    for (int index = 0; index < rows.size(); index++) { // each holds the values that differ from the row before
      for (var entry : rows.get(index).getAsJsonObject().getAsJsonObject("set").entrySet()) {
        JsonElement cell = entry.getValue();
        if (cell.isJsonNull()) {
          cells.remove(entry.getKey());
        } else {
          cells.put(entry.getKey(), cell.getAsJsonPrimitive().isString() ? cell.getAsString() : cell.getAsDouble());
        }
      }
      fill.fill(new HashMap<>(cells), layout, batch, index);
    }
    float[] scores = score(batch);
    for (int index = 0; index < rows.size(); index++) {
      JsonObject row = rows.get(index).getAsJsonObject();
      float found = scores[index * width + row.get("output").getAsInt()];
      if (!(Math.abs(found - row.get("score").getAsDouble()) <= row.get("tolerance").getAsDouble())) {
        throw new IllegalStateException(
            "Golden row %d scores %s, not %s. ".formatted(index, found, row.get("score"))
                + "Check the order, type and missing values of the columns. "
                + "The row sets %.300s".formatted(row.get("set")));
      }
    }
    return rows.size();
  }

  private static JsonObject versioned(Map<String, String> metadata, String key, int newest) {
    JsonObject value = JsonParser.parseString(metadata.get(key)).getAsJsonObject();
    if (value.get("version").getAsInt() > newest) {
      throw new IllegalArgumentException("The model's " + key + " is newer than this code");
    }
    return value;
  }

  private static List<String> strings(JsonElement array) {
    if (array == null || array.isJsonNull()) {
      return List.of();
    }
    return array.getAsJsonArray().asList().stream().map(JsonElement::getAsString).toList();
  }

  /** Where each of the model's columns stands among the service's. */
  private static int[] places(List<String> wanted, List<String> supplied, String kind) {
    for (String name : wanted) {
      if (!supplied.contains(name)) {
        throw new IllegalArgumentException(
            "The model needs the %s column '%s', which the service lacks".formatted(kind, name));
      }
    }
    return wanted.stream().mapToInt(supplied::indexOf).toArray();
  }
}
