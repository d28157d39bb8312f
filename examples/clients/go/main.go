// The four kinds of request: go run . [HOST:PORT]
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"example/stepserve/gen/inference"
	stepservev1 "example/stepserve/gen/stepserve/v1"
)

type parameters = map[string]*inference.InferParameter

func integer(value int64) *inference.InferParameter {
	return &inference.InferParameter{ParameterChoice: &inference.InferParameter_Int64Param{Int64Param: value}}
}

func boolean(value bool) *inference.InferParameter {
	return &inference.InferParameter{ParameterChoice: &inference.InferParameter_BoolParam{BoolParam: value}}
}

// smooth makes a request with one row. Large tensors are better sent in RawInputContents.
func smooth(reading []float32, params parameters) *inference.ModelInferRequest {
	return &inference.ModelInferRequest{
		ModelName:  "smooth",
		Parameters: params,
		Inputs: []*inference.ModelInferRequest_InferInputTensor{{
			Name:     "reading",
			Datatype: "FP32",
			Shape:    []int64{1, 2},
			Contents: &inference.InferTensorContents{Fp32Contents: reading},
		}},
	}
}

// show prints the first output. Outputs are always raw, and little-endian.
func show(label string, response *inference.ModelInferResponse) {
	fmt.Print(label, ":")
	for raw := response.RawOutputContents[0]; len(raw) > 0; raw = raw[4:] {
		fmt.Printf(" %.2f", math.Float32frombits(binary.LittleEndian.Uint32(raw)))
	}
	fmt.Println()
}

func unary(ctx context.Context, conn *grpc.ClientConn) error {
	response, err := inference.NewGRPCInferenceServiceClient(conn).ModelInfer(ctx, smooth([]float32{8, 16}, nil))
	if err != nil {
		return err
	}
	show("unary", response)
	return nil
}

func rollout(ctx context.Context, conn *grpc.ClientConn) error {
	stream, err := inference.NewGRPCInferenceServiceClient(conn).ModelStreamInfer(ctx)
	if err != nil {
		return err
	}
	// After io.EOF, it is Recv that gives the reason.
	if err := stream.Send(smooth([]float32{8, 16}, parameters{"steps": integer(3)})); err != nil && err != io.EOF {
		return err
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		// A failed request does not end the stream.
		if message.ErrorMessage != "" {
			return errors.New(message.ErrorMessage)
		}
		response := message.InferResponse
		show(fmt.Sprint("rollout step ", response.Parameters["step"].GetInt64Param()), response)
	}
}

// sequence leaves the level on the server between requests.
func sequence(ctx context.Context, conn *grpc.ClientConn) error {
	client := inference.NewGRPCInferenceServiceClient(conn)
	id := rand.Int64()
	readings := [][]float32{{8, 16}, {0, 4}, {3, -6}}
	for index, reading := range readings {
		response, err := client.ModelInfer(ctx, smooth(reading, parameters{
			"sequence_id":    integer(id),
			"sequence_start": boolean(index == 0),
			"sequence_end":   boolean(index == len(readings)-1),
		}))
		if err != nil {
			return err
		}
		show(fmt.Sprint("sequence position ", response.Parameters["position"].GetInt64Param()), response)
	}
	return nil
}

// generate names no Model, and so gets the server's only language model.
func generate(ctx context.Context, conn *grpc.ClientConn) error {
	stream, err := stepservev1.NewGenerationServiceClient(conn).Generate(ctx, &stepservev1.GenerateRequest{
		Input:    &stepservev1.GenerateRequest_Prompt{Prompt: "Once upon a time"},
		Sampling: &stepservev1.Sampling{MaxTokens: proto.Uint32(16), Temperature: proto.Float32(0)},
	})
	if err != nil {
		return err
	}
	fmt.Print("text: ")
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			fmt.Println()
			return nil
		} else if err != nil {
			return err
		}
		fmt.Print(response.Text)
	}
}

func run(target string) error {
	conn, err := grpc.NewClient(target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		// gRPC's default refuses a response above 4 MiB.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(256<<20)))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for _, call := range []func(context.Context, *grpc.ClientConn) error{unary, rollout, sequence, generate} {
		if err := call(ctx, conn); err != nil {
			return err
		}
	}
	return nil
}

func main() {
	target := "127.0.0.1:8001"
	if len(os.Args) > 1 {
		target = os.Args[1]
	}
	if err := run(target); err != nil {
		log.Fatal(err)
	}
}
